"""Colour jitter and normalisation: drawn in the loader, and applied to whole batches on the device."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.data.transforms import IMAGENET_MEAN, IMAGENET_STD
from ds_train.task import Batch

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
TOUCH: Normalisation = (IMAGENET_MEAN, IMAGENET_STD)
PHOTO: Normalisation = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
# The most that brightness, contrast, saturation and hue change.
_REACH = {"full": (0.4, 0.4, 0.5, 0.3), "light": (0.1, 0.1, 0.1, 0.1)}


class Jitter(NamedTuple):
    amounts: np.ndarray
    order: np.ndarray


def draw(level: str, rng: np.random.Generator) -> Jitter:
    return Jitter(rng.uniform(-1, 1, 4) * _REACH[level], rng.permutation(4))


def collate(jitters: Sequence[Jitter]) -> Batch:
    """Says which rows take each change at each turn, so that the device never has to be asked."""
    turns = np.stack([jitter.order for jitter in jitters], axis=1)
    return {
        "jitter_amounts": torch.tensor(
            np.stack([jitter.amounts for jitter in jitters], axis=1), dtype=torch.float32
        ),
        "jitter_rows": torch.from_numpy(turns.argsort(axis=1, kind="stable")),
        "jitter_counts": [np.bincount(turn, minlength=4).tolist() for turn in turns],
    }


def to_images(pixels: Tensor) -> Tensor:
    """uint8 [count, frame, height, width, 3] to floats from 0 to 1, with colours before rows."""
    return pixels.movedim(-1, 2).contiguous() / 255


def jittered(images: Tensor, batch: Batch) -> Tensor:
    """In place. One draw covers all frames of a clip."""
    for rows, counts in zip(batch.get("jitter_rows", ()), batch.get("jitter_counts", ()), strict=True):
        for change, amounts, chosen in zip(
            _CHANGES, batch["jitter_amounts"], rows.split(counts), strict=True
        ):
            changed = change(images.index_select(0, chosen), amounts[chosen].view(-1, 1, 1, 1, 1))
            images.index_copy_(0, chosen, changed.clamp_(0, 1))
    return images


def normalised(images: Tensor, kind: Normalisation) -> Tensor:
    mean, std = _constants(kind, images.device)
    return images.sub_(mean).div_(std)


def to_pixels(images: Tensor) -> Tensor:
    """Undoes `normalised` and `to_images` for touch."""
    mean, std = _constants(TOUCH, images.device)
    return ((images * std + mean).clamp(0, 1) * 255).round().byte().movedim(2, -1)


@cache
def _constants(kind: Normalisation, device: torch.device) -> Tensor:
    return torch.tensor(kind, device=device)[..., None, None]


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=2)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _brightness(images: Tensor, amount: Tensor) -> Tensor:
    return images.mul_(1 + amount)


def _contrast(images: Tensor, amount: Tensor) -> Tensor:
    return images.lerp_(_grey(images).mean((3, 4), keepdim=True), -amount)


def _saturation(images: Tensor, amount: Tensor) -> Tensor:
    return images.lerp_(_grey(images), -amount)


def _hue(images: Tensor, turns: Tensor) -> Tensor:
    """A turn keeps each pixel's highest and lowest value."""
    red, green, blue = images.split(1, dim=2)
    high = red.maximum(green).maximum(blue)
    span = high - red.minimum(green).minimum(blue)
    sixths = torch.where(
        high == red, green - blue, torch.where(high == green, blue - red + 2 * span, red - green + 4 * span)
    )
    sixths = sixths.div_(span.clamp(min=1e-12)).add_(6 * turns)
    # A colour is lowest opposite its own place on the wheel: red at 0, green at 2 and blue at 4.
    apart = (sixths - torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)).div_(6)
    apart = apart.sub_(apart.round()).abs_().mul_(6)
    return torch.addcmul(high, span, apart.sub_(1).clamp_(0, 1), value=-1)


_CHANGES = (_brightness, _contrast, _saturation, _hue)
