"""A sample's picture as a square: cut afresh, or as one of its fixed crops."""

import numpy as np
from PIL import Image
from torch import Tensor

from data_tools.errors import UserError
from data_tools.reader import Dataset, Sample
from ds_train.data.transforms import resized_crop
from ds_train.engines.masked_image.config import Inputs
from ds_train.util.seeds import derive_seed


def check_pictures(dataset: Dataset) -> None:
    if others := [f"{len(rows):,} {group}" for group, rows in dataset.groups.items() if group != "stills"]:
        raise UserError(f"{dataset.path}: every sample must be one still picture, but it has {others[0]}")


def choose_crop(draw: np.ndarray, crops: int, training: bool) -> int:
    return int(draw[0] * crops) if training else 0


def crop(sample: Sample, inputs: Inputs, draw: np.ndarray, training: bool) -> Tensor:
    """`draw` is two uniform numbers."""
    (pixels,) = sample.pictures([0])
    if training and not inputs.crops:
        return _cut(pixels, inputs, draw.tolist())
    return fixed_crop(pixels, inputs, sample.row, choose_crop(draw, inputs.crops or 1, training))


def fixed_crop(pixels: np.ndarray, inputs: Inputs, row: int, number: int) -> Tensor:
    """Crop 0 is the centre."""
    position = np.random.default_rng(derive_seed("crop", row, number)).random(2).tolist() if number else None
    return _cut(pixels, inputs, position)


def _cut(pixels: np.ndarray, inputs: Inputs, position: list[float] | None) -> Tensor:
    return resized_crop(pixels, inputs.size, inputs.short_side, position, Image.Resampling.LANCZOS)
