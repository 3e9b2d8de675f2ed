"""Crop a sample's image, convert its pixels, and choose the tokens that the masked phase hides."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_tools.errors import UserError
from data_tools.reader import Dataset, Sample
from ds_train.data.transforms import resized_crop
from ds_train.engines.masked_image.config import Inputs
from ds_train.engines.masked_image.scales import Scales
from ds_train.toolkit.reproducibility import derive_seed


def check_images(dataset: Dataset) -> None:
    """Raise UserError unless every sample of the dataset is one still image."""
    for group, rows in dataset.groups.items():
        if group != "stills":
            raise UserError(
                f"{dataset.path}: every sample must be one still picture, but it has {len(rows):,} {group}"
            )


def crop_draw(rng: np.random.Generator, inputs: Inputs) -> np.ndarray:
    """Draw the uniform random numbers that choose a crop: two for its place, and one for any flip."""
    return rng.random(3 if inputs.flip else 2)


def choose_crop(draw: np.ndarray, crops: int, *, training: bool) -> int:
    """Return the number of one of the fixed crops: at random in training, and otherwise the centre's."""
    return int(draw[0] * crops) if training else 0


def load_crop(sample: Sample, inputs: Inputs, draw: np.ndarray, *, training: bool) -> Tensor:
    """Decode a sample's image, and return a square crop of it as uint8 [size, size, 3].

    Training crops anywhere or, with `inputs.crops`, takes one of that many fixed crops, as a cache does.

    Args:
        draw: From `crop_draw`.
    """
    (pixels,) = sample.pictures([0])
    if training and not inputs.crops:
        return _resized_crop(pixels, inputs, draw[:2].tolist(), mirrored=inputs.flip and draw[2] < 0.5)
    return fixed_crop(pixels, inputs, sample.row, choose_crop(draw, inputs.crops or 1, training=training))


def fixed_crop(pixels: np.ndarray, inputs: Inputs, row: int, number: int) -> Tensor:
    """Cut the crop that depends only on the sample's row and the crop's number.

    Crop 0 is the centre. With `inputs.flip`, the odd ones are mirrored.
    """
    position = np.random.default_rng(derive_seed("crop", row, number)).random(2).tolist() if number else None
    return _resized_crop(pixels, inputs, position, mirrored=inputs.flip and number % 2 == 1)


def _resized_crop(
    pixels: np.ndarray, inputs: Inputs, position: list[float] | None, *, mirrored: bool
) -> Tensor:
    crop = resized_crop(pixels, inputs.size, inputs.short_side, position, Image.Resampling.LANCZOS)
    return crop.flip(1) if mirrored else crop


def to_images(pixels: Tensor) -> Tensor:
    """Convert uint8 pixels [batch, height, width, 3] to images [batch, 3, height, width] in [−1, 1]."""
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def to_pixels(images: Tensor) -> Tensor:
    """Convert images [batch, 3, height, width] in [−1, 1] to uint8 pixels [batch, height, width, 3]."""
    return ((images.clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8).permute(0, 2, 3, 1)


def hidden_positions(noise: np.ndarray, scales: Scales, counts: list[int]) -> Tensor:
    """Choose the tokens to hide: in each scale, those with the lowest noise.

    Args:
        noise: Uniform random numbers [batch, positions].
        counts: How many tokens each scale hides.

    Returns:
        Sorted positions [batch, sum(counts)].
    """
    by_scale = [
        span.start + noise[:, span].argsort()[:, :count]
        for span, count in zip(scales.spans, counts, strict=True)
    ]
    return torch.from_numpy(np.sort(np.hstack(by_scale)))
