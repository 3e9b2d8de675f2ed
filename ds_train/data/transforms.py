"""Crop, resize and normalize images.

Crop and resize in `Engine.prepare`, so that loader workers pass small uint8 tensors on. Call `normalize` in
the model, where it runs on the device.
"""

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
    """Cut the largest square out of an image, and resize it.

    Cropping first resizes no pixel that would be thrown away.

    Args:
        pixels: A uint8 image, [height, width, 3].
        size: The side of the result.
        position: Where the square lies along the long side, from 0 up to but not including 1. Pass
            `rng.random()`.

    Returns:
        A uint8 tensor, [size, size, 3].
    """
    side = min(pixels.shape[:2])
    top, left = (int(position * (length - side + 1)) for length in pixels.shape[:2])
    return stretch(pixels[top : top + side, left : left + side], size)


def stretch(pixels: np.ndarray, size: int) -> Tensor:
    """Resize a whole uint8 image, [height, width, 3], to [size, size, 3], whatever its aspect ratio."""
    return resize(pixels, (size, size))


def resize(pixels: np.ndarray, shape: tuple[int, int]) -> Tensor:
    """Resize a whole uint8 image, [height, width, 3], to [*shape, 3], with torch's vectorised bilinear
    kernel.
    """
    # The axes are reordered in NumPy, where that takes a tenth of the time. No pixel moves.
    image = np.require(pixels[None], requirements=("C", "W")).transpose(0, 3, 1, 2)
    resized = functional.interpolate(torch.from_numpy(image), shape, mode="bilinear", antialias=True)
    return torch.from_numpy(resized.numpy()[0].transpose(1, 2, 0))


def centre_crop(pixels: np.ndarray, size: int) -> Tensor:
    """Resize an image so that its short side is `size`, and cut out the central square.

    Args:
        pixels: A uint8 image, [height, width, 3].
        size: The side of the result.

    Returns:
        A uint8 tensor, [size, size, 3].
    """
    return resized_crop(pixels, size, size, None, Image.Resampling.BILINEAR)


def resized_crop(
    pixels: np.ndarray, size: int, short_side: int, position: Sequence[float] | None, kernel: Image.Resampling
) -> Tensor:
    """Resize an image and cut a square out of it, in one pass.

    Args:
        pixels: A uint8 image, [height, width, 3].
        size: The side of the square.
        short_side: The length of the image's short side after resizing.
        position: Where the square lies, from 0 to 1, across and down. None is the centre.
        kernel: Pillow's resampling filter.

    Returns:
        A uint8 tensor, [size, size, 3].
    """
    image = Image.fromarray(pixels)
    resized = [short_side * length // min(image.size) for length in image.size]
    corner = (
        [round((full - size) / 2) for full in resized]
        if position is None
        else [int(share * (full - size + 1)) for share, full in zip(position, resized, strict=True)]
    )
    # The square's edges, in the pixels of the original image.
    (left, right), (top, bottom) = (
        [(start + edge) * length / full for edge in (0, size)]
        for start, length, full in zip(corner, image.size, resized, strict=True)
    )
    return torch.from_numpy(np.array(image.resize((size, size), kernel, box=(left, top, right, bottom))))


def normalize(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Scale pixels to [0, 1], then subtract ImageNet's mean and divide by its standard deviation.

    Args:
        pixels: A uint8 tensor with the channels last, [..., width, 3], on any device.
        dtype: The type of the result. The arithmetic is in float32.

    Returns:
        A tensor of the same shape, with the channels still last.
    """
    scale, shift = _normalization(pixels.shape[-2], pixels.device)
    return pixels.flatten(-2).float().mul_(scale).add_(shift).view(pixels.shape).to(dtype)


@cache
def _normalization(width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a scale and a shift, [width * 3] each. Broadcasting over three values would not vectorise."""
    mean = torch.tensor(IMAGENET_MEAN).repeat(width)
    std = torch.tensor(IMAGENET_STD).repeat(width)
    return (1 / (255 * std)).to(device), (-mean / std).to(device)
