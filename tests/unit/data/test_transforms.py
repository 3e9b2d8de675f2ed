import numpy as np
import pytest
import torch
from PIL import Image

from ds_train.data import transforms
from ds_train.engines.video_text.data import pad_to_square


def noise(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))


def largest_difference(tensor, image):
    return np.abs(tensor.numpy().astype(int) - np.asarray(image)).max()


@pytest.mark.parametrize("size", [(320, 240), (333, 500), (224, 224), (50, 41), (1001, 227)])
def test_the_centre_crop_is_the_usual_resize_then_crop(size):
    image = noise(size)
    width, height = (int(224 * length / min(size)) for length in size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    usual = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
    assert largest_difference(transforms.centre_crop(np.array(image), 224), usual) <= 1


@pytest.mark.parametrize(("position", "start"), [(0, 0), (0.5, 40), (0.99999, 80)])
def test_the_random_crop_reaches_both_ends(position, start):
    for size, box in (((320, 240), (start, 0, start + 240, 240)), ((240, 320), (0, start, 240, start + 240))):
        expected = noise(size).crop(box).resize((224, 224), Image.Resampling.BILINEAR)
        assert largest_difference(transforms.random_crop(np.array(noise(size)), 224, position), expected) <= 1


def test_padding_keeps_the_whole_picture():
    square = pad_to_square(np.full((40, 80, 3), 255, np.uint8), 32)
    assert square[:, :, 0].float().mean(1).tolist() == [0] * 8 + [255] * 16 + [0] * 8


def test_normalisation():
    pixels = torch.randint(0, 256, (2, 3, 4, 5, 3), dtype=torch.uint8)
    expected = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    torch.testing.assert_close(transforms.normalize(pixels), expected)
