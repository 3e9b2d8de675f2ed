"""Inpainting, outpainting and class editing."""

import numpy as np
import pytest
import torch
from PIL import Image

import ds_train
from data_tools.errors import UserError
from ds_train.engines.masked_image.config import Sampling
from ds_train.engines.masked_image.editing import Canvas
from ds_train.engines.masked_image.sampling import Known, Sampler
from ds_train.engines.masked_image.scales import Scales
from tests.support.engines import export_of, lively_model
from tests.support.helpers import picture

WANTED = [(0, 0), (0, 1), (5, 0)]


def box_mask(shape, rows, columns):
    mask = np.zeros(shape, bool)
    mask[slice(*rows), slice(*columns)] = True
    return mask


def test_only_tokens_under_the_mask_change_and_they_depend_on_the_others(make_masked):
    engine = make_masked()
    quantizer = engine.tokenizer.quantizer(torch.device("cpu"))
    sampler = Sampler(
        lively_model(engine).requires_grad_(False), quantizer, Sampling(refine=3), seal_hidden=False
    )
    tokens = torch.arange(30)
    is_redrawn = Canvas(np.zeros((16, 16, 3)), box_mask((16, 16), (0, 16), (8, 16))).token_mask(engine.scales)
    edited = sampler(WANTED, Known(tokens, is_redrawn))
    assert (edited == tokens)[:, ~is_redrawn].all()
    assert (edited != tokens)[:, is_redrawn].float().mean() > 0.8

    # Only the masked branch can see this change, which is in the finest grid.
    other = torch.where(torch.arange(30) >= 14, 31 - tokens, tokens)
    assert not torch.equal(sampler(WANTED, Known(other, is_redrawn))[:, is_redrawn], edited[:, is_redrawn])
    assert torch.equal(sampler(WANTED, Known(tokens, torch.ones(30, dtype=bool))), sampler(WANTED))


def test_the_model_sees_a_square_around_the_mask():
    def canvas(rows, columns):
        return Canvas(np.zeros((40, 100, 3), np.uint8), box_mask((40, 100), rows, columns))

    assert canvas((5, 10), (50, 60)).window == (slice(0, 40), slice(35, 75))
    assert canvas((5, 10), (95, 100)).window == (slice(0, 40), slice(60, 100))
    assert canvas((5, 10), (10, 70)).window == (slice(0, 40), slice(10, 70))
    # The top right quarter, and then one pixel, which only the finest grid redraws.
    scales = Scales([1, 2, 4])
    assert canvas((0, 20), (80, 100)).token_mask(scales).nonzero()[:, 0].tolist() == [2, 7, 8, 11, 12]
    assert canvas((39, 40), (0, 1)).token_mask(scales).nonzero()[:, 0].tolist() == [17]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "photo.png").write_bytes(picture(0, (50, 30), "PNG"))
    Image.fromarray(box_mask((30, 50), (5, 25), (20, 45))).save(tmp_path / "mask.png")
    return {"image": tmp_path / "photo.png", "mask": tmp_path / "mask.png"}


def test_predict_keeps_every_pixel_outside_the_mask(make_masked, files, tmp_path):
    loaded = ds_train.load(export_of(make_masked(), tmp_path / "export"))
    photo = np.array(Image.open(files["image"]))
    mask = np.array(Image.open(files["mask"]))
    loaded.predict(**files, classes="red disc,blue ring", per_class=2, out=tmp_path / "edits.npz")
    edits = np.load(tmp_path / "edits.npz")["arr_0"]
    assert (edits == photo)[:, ~mask].all() and (edits != photo)[:, mask].mean() > 0.9
    assert len(np.unique(edits, axis=0)) == 4

    loaded.predict(image=files["image"], extend="6,0,0,4", per_class=1, out=tmp_path / "wider")
    (file,) = (tmp_path / "wider").rglob("*.png")
    wider = np.array(Image.open(file))
    assert file.parent.name == "8-no_class" and wider.shape == (34, 56, 3)
    assert (wider[:30, 6:] == photo).all() and (wider[:30, :6] != photo[:, :1]).mean() > 0.9

    assert loaded.predict(**files, out=tmp_path / "grid.png")[0]["samples"] == 8
    for keys in ({"image": files["image"]}, {"mask": files["mask"]}, {**files, "extend": "1,2"}):
        with pytest.raises(UserError, match="extend"):
            loaded.predict(**keys)


def test_masks_as_people_save_them(files, tmp_path):
    mask = np.array(Image.open(files["mask"]))
    black = np.zeros((30, 50, 3), np.uint8)
    forms = {
        "ones.png": mask.astype(np.uint8),
        "red.png": (mask[..., None] * [128, 0, 0]).astype(np.uint8),
        "lossy.jpg": mask.astype(np.uint8) * 255,
        "erased.png": np.dstack([black, ~mask * np.uint8(255)]),
    }
    for name, pixels in forms.items():
        Image.fromarray(pixels).save(tmp_path / name)
        assert (Canvas.read(files["image"], tmp_path / name, ()).mask == mask).all(), name
    for pixels, message in ((black, "masks nothing"), (~black, "masks everything"), (black[:9], "is 50×9")):
        Image.fromarray(pixels).save(tmp_path / "bad.png")
        with pytest.raises(UserError, match=f"bad.png: {message}"):
            Canvas.read(files["image"], tmp_path / "bad.png", ())
