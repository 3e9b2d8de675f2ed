"""Decoded pictures to uint8 squares in the workers, and to normalised floats on the device."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def random_crop(pixels: np.ndarray, size: int, position: float) -> Tensor:
    """The largest square, `position` (0 to 1) along the long side, resized to [size, size, 3].

    Cropping first resizes no pixel that would be thrown away.
    """
    side = min(pixels.shape[:2])
    top, left = (int(position * (length - side + 1)) for length in pixels.shape[:2])
    return stretch(pixels[top : top + side, left : left + side], size)


def stretch(pixels: np.ndarray, size: int) -> Tensor:
    return resize(pixels, (size, size))


def resize(pixels: np.ndarray, shape: tuple[int, int]) -> Tensor:
    """The whole picture as [*shape, 3], through torch's uint8 kernel, which is vectorised."""
    image = torch.from_numpy(np.require(pixels[None], requirements=("C", "W"))).permute(0, 3, 1, 2)
    resized = functional.interpolate(image, shape, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0)


def centre_crop(pixels: np.ndarray, size: int) -> Tensor:
    return resized_crop(pixels, size, size, None, Image.Resampling.BILINEAR)


def resized_crop(
    pixels: np.ndarray, size: int, short_side: int, position: Sequence[float] | None, kernel: Image.Resampling
) -> Tensor:
    """The pixels of resizing to `short_side` and then cropping, in one pass.

    `position` is from 0 to 1, across and down; None is the centre.
    """
    image = Image.fromarray(pixels)
    resized = [short_side * length // min(image.size) for length in image.size]
    corner = (
        [round((full - size) / 2) for full in resized]
        if position is None
        else [int(share * (full - size + 1)) for share, full in zip(position, resized, strict=True)]
    )
    (left, right), (top, bottom) = (
        [(start + edge) * length / full for edge in (0, size)]
        for start, length, full in zip(corner, image.size, resized, strict=True)
    )
    return torch.from_numpy(np.array(image.resize((size, size), kernel, box=(left, top, right, bottom))))


def normalize(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """uint8 with colours last, to ImageNet-normalised floats."""
    scale, shift = _normalization(pixels.shape[-2], pixels.device)
    return pixels.flatten(-2).float().mul_(scale).add_(shift).view(pixels.shape).to(dtype)


@cache
def _normalization(width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Constants for a whole row of pixels: broadcasting over only three values does not vectorise."""
    mean, std = torch.tensor(IMAGENET_MEAN).repeat(width), torch.tensor(IMAGENET_STD).repeat(width)
    return (1 / (255 * std)).to(device), (-mean / std).to(device)
