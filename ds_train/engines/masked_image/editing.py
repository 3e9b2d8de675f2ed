"""The image and the mask of an edit: inpainting, outpainting or a change of class."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from data_tools.errors import UserError
from ds_train.engines.masked_image.scales import Scales
from ds_train.toolkit.image_files import read_image

# A token is redrawn if the mask covers more than this share of its cell.
_REDRAWN_ABOVE = 0.5
_GREY = 128


@dataclass(frozen=True)
class Canvas:
    """An image of any size, and the part of it to draw again.

    Attributes:
        pixels: uint8 [height, width, 3].
        mask: Boolean [height, width], true where to draw.
    """

    pixels: np.ndarray
    mask: np.ndarray

    @classmethod
    def read(cls, image: Path, mask: Path | None, extend: Sequence[int]) -> "Canvas":
        """Read an image and its mask, and add masked margins: one width, or left, top, right and bottom."""
        pixels = read_image(image)
        flags = _read_mask(mask, pixels.shape[:2]) if mask else np.zeros(pixels.shape[:2], bool)
        left, top, right, bottom = np.resize(extend or [0], 4)
        margins = ((top, bottom), (left, right))
        return cls(np.pad(pixels, (*margins, (0, 0)), "edge"), np.pad(flags, margins, constant_values=True))

    @cached_property
    def window(self) -> tuple[slice, ...]:
        """The rows and columns that the model sees: the largest square around the mask, or all it spans."""
        spans = []
        for length, is_masked in zip(self.mask.shape, (self.mask.any(1), self.mask.any(0)), strict=True):
            first, last = np.flatnonzero(is_masked)[[0, -1]]
            side = max(min(self.mask.shape), last + 1 - first)
            start = np.clip((first + last + 1 - side) // 2, 0, length - side)
            spans.append(slice(start, start + side))
        return tuple(spans)

    def square(self, size: int) -> Tensor:
        """Resize the window to the model's input, uint8 [size, size, 3]."""
        return torch.from_numpy(_resized(self.pixels[self.window], (size, size)))

    def token_mask(self, scales: Scales) -> Tensor:
        """Flag the tokens to redraw, as boolean [positions].

        In the finest grid those are all that the mask touches, so that even a thin scratch is drawn again.
        """
        mask = torch.from_numpy(self.mask[self.window])[None].float()
        shares = [functional.adaptive_avg_pool2d(mask, side).flatten() for side in scales.sides]
        return torch.cat([*(share > _REDRAWN_ABOVE for share in shares[:-1]), shares[-1] > 0])

    def filled(self, drawn: np.ndarray) -> np.ndarray:
        """Paste the masked part of the model's square, uint8 [size, size, 3], into the whole image."""
        result = self.pixels.copy()
        mask = self.mask[self.window]
        result[self.window][mask] = _resized(drawn, mask.shape)[mask]
        return result

    def marked(self) -> np.ndarray:
        """Return the image with its masked part in grey."""
        return np.where(self.mask[..., None], _GREY, self.pixels)


def _read_mask(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Flag a mask's bright pixels. Bright is relative, so that 0 and 1, or a palette's colours, will do."""
    brightness = read_image(path).max(-1)
    if brightness.shape != shape:
        height, width = brightness.shape
        raise UserError(f"{path}: is {width}×{height} pixels, and the image is {shape[1]}×{shape[0]}")
    flags = brightness > brightness.max() / 2
    if flags.all() or not flags.any():
        raise UserError(
            f"{path}: masks {'everything' if flags.any() else 'nothing'}. "
            "Make it white or transparent where to draw, and black where to keep"
        )
    return flags


def _resized(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.array(Image.fromarray(pixels).resize((shape[1], shape[0]), Image.Resampling.LANCZOS))
