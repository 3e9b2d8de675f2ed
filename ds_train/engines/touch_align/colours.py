"""Jitter and normalise colours. The loader draws the jitter, and the device applies it to whole batches.

Throughout, `images` is float [count, frames, 3, height, width].
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.data.transforms import IMAGENET_MEAN, IMAGENET_STD
from ds_train.task import Batch

# The mean and the standard deviation of red, green and blue.
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
TOUCH: Normalisation = (IMAGENET_MEAN, IMAGENET_STD)
PHOTO: Normalisation = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
# The most that brightness, contrast, saturation and hue change.
_MAX_CHANGE = {"full": (0.4, 0.4, 0.5, 0.3), "light": (0.1, 0.1, 0.1, 0.1)}


class Jitter(NamedTuple):
    """One sample's changes of brightness, contrast, saturation and hue, and the order to apply them in."""

    amounts: np.ndarray
    order: np.ndarray


def draw(level: str, rng: np.random.Generator) -> Jitter:
    """Draw a jitter at the level "full" or "light"."""
    return Jitter(rng.uniform(-1, 1, 4) * _MAX_CHANGE[level], rng.permutation(4))


def collate(jitters: Sequence[Jitter]) -> Batch:
    """Stack jitters into a batch. Rows are grouped by change here, so the device is never waited for.

    Returns:
        `jitter_amounts` as [change, count]. For each of the four turns, `jitter_rows` has the rows sorted by
        the change that they take then, and `jitter_counts` how many take each.
    """
    orders = np.stack([jitter.order for jitter in jitters], axis=1)
    return {
        "jitter_amounts": torch.tensor(
            np.stack([jitter.amounts for jitter in jitters], axis=1), dtype=torch.float32
        ),
        "jitter_rows": torch.from_numpy(orders.argsort(axis=1, kind="stable")),
        "jitter_counts": [np.bincount(turn, minlength=4).tolist() for turn in orders],
    }


def to_images(pixels: Tensor) -> Tensor:
    """Convert uint8 [count, frames, height, width, 3] to images with values from 0 to 1."""
    return pixels.movedim(-1, 2).contiguous() / 255


def jittered(images: Tensor, batch: Batch) -> Tensor:
    """Apply a batch's jitter, if it has any, in place. All frames of a clip change alike."""
    for rows, counts in zip(batch.get("jitter_rows", ()), batch.get("jitter_counts", ()), strict=True):
        for change, amounts, chosen in zip(
            _CHANGES, batch["jitter_amounts"], rows.split(counts), strict=True
        ):
            changed = change(images.index_select(0, chosen), amounts[chosen].view(-1, 1, 1, 1, 1))
            images.index_copy_(0, chosen, changed.clamp_(0, 1))
    return images


def normalised(images: Tensor, statistics: Normalisation) -> Tensor:
    """Normalise images in place, by `TOUCH` or `PHOTO`."""
    mean, std = _constants(statistics, images.device)
    return images.sub_(mean).div_(std)


def to_pixels(images: Tensor) -> Tensor:
    """Undo `normalised` and `to_images` for touch images."""
    mean, std = _constants(TOUCH, images.device)
    return ((images * std + mean).clamp(0, 1) * 255).round().byte().movedim(2, -1)


@cache
def _constants(statistics: Normalisation, device: torch.device) -> Tensor:
    """Return the mean and standard deviation as [2, 3, 1, 1], copied to each device once."""
    return torch.tensor(statistics, device=device)[..., None, None]


def _grey(images: Tensor) -> Tensor:
    """Return the luma, with one channel."""
    red, green, blue = images.split(1, dim=2)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _brightness(images: Tensor, amount: Tensor) -> Tensor:
    return images.mul_(1 + amount)


def _contrast(images: Tensor, amount: Tensor) -> Tensor:
    return images.lerp_(_grey(images).mean((3, 4), keepdim=True), -amount)


def _saturation(images: Tensor, amount: Tensor) -> Tensor:
    return images.lerp_(_grey(images), -amount)


def _hue(images: Tensor, amount: Tensor) -> Tensor:
    """Rotate each image's hue by a fraction of the colour wheel. A pixel's highest and lowest values stay."""
    red, green, blue = images.split(1, dim=2)
    high = red.maximum(green).maximum(blue)
    span = high - red.minimum(green).minimum(blue)
    sixths = torch.where(
        high == red, green - blue, torch.where(high == green, blue - red + 2 * span, red - green + 4 * span)
    )
    sixths = sixths.div_(span.clamp(min=1e-12)).add_(6 * amount)
    # A colour is lowest opposite its own place on the wheel: red at 0, green at 2 and blue at 4.
    apart = (sixths - torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)).div_(6)
    apart = apart.sub_(apart.round()).abs_().mul_(6)
    return torch.addcmul(high, span, apart.sub_(1).clamp_(0, 1), value=-1)


_CHANGES = (_brightness, _contrast, _saturation, _hue)
