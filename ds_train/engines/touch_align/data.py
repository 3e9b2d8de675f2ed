"""Samples to micro-batches, in the loader's workers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_tools.errors import BadSample
from data_tools.media import pictures
from data_tools.reader import Sample
from data_tools.sources.touch.moments import CLIP_FRAMES
from ds_train.data.transforms import resized_crop, stretch
from ds_train.engines.touch_align import colours
from ds_train.task import Batch

_PHOTO_DEGREES = 20


class Touch(NamedTuple):
    """A still or a clip, as uint8 [frame, size, size, 3]."""

    frames: Tensor
    sensor: int
    jitter: colours.Jitter | None


@dataclass
class Example:
    # One, or a triplet, or the fingers of a grasp.
    touches: list[Touch]
    fields: dict[str, Any] = field(default_factory=dict)
    photo: Tensor | None = None
    tokens: tuple[int, ...] = ()
    # The patches that the masked pass sees.
    kept: np.ndarray | None = None


def window(sample: Sample, rng: np.random.Generator, training: bool) -> list[int]:
    """The four frames that stand for a sample; a still is the last. A short clip repeats its end."""
    if not (count := sample.frame_count):
        raise BadSample("it has no frames")
    spare = max(0, count - CLIP_FRAMES)
    start = int(rng.integers(spare + 1)) if training and spare else spare // 2
    return [min(start + at, count - 1) for at in range(CLIP_FRAMES)]


def load_touch(
    sample: Sample, positions: Sequence[int], sensor: int, size: int, augment: str, rng: np.random.Generator
) -> Touch:
    frames = torch.stack([stretch(pixels, size) for pixels in sample.pictures(positions)])
    if augment == "off":
        return Touch(frames, sensor, None)
    axes = [axis for axis in (1, 2) if rng.random() < 0.5]
    return Touch(frames.flip(axes) if axes else frames, sensor, colours.draw(augment, rng))


def load_photo(sample: Sample, size: int, augment: str, rng: np.random.Generator) -> Tensor | None:
    if not sample.photo:
        return None
    pixels = pictures.decode(*sample.read([sample.photo]))
    if augment != "off":
        pixels = np.asarray(Image.fromarray(pixels).rotate(rng.uniform(-_PHOTO_DEGREES, _PHOTO_DEGREES)))
    square = resized_crop(pixels, size, size, None, Image.Resampling.BICUBIC)
    return square.flip(1) if augment != "off" and rng.random() < 0.5 else square


def stack_touches(examples: Sequence[Example]) -> Batch:
    """Every example's first touch, then every second one, and so on."""
    touches = [
        touch for same in zip(*(example.touches for example in examples), strict=True) for touch in same
    ]
    batch: Batch = {
        "touch": torch.stack([touch.frames for touch in touches]),
        "sensors": torch.tensor([touch.sensor for touch in touches]),
        "fields": [example.fields for example in examples],
    }
    if kept := [example.kept for example in examples if example.kept is not None]:
        batch["kept"] = torch.from_numpy(np.stack(kept))
    jitters = [touch.jitter for touch in touches if touch.jitter]
    return batch | colours.collate(jitters) if jitters else batch


def stack_pairs(examples: Sequence[Example], size: int) -> Batch:
    """Only real photos travel, and only touches with a partner are embedded.

    A tower with no input at all gets one that no term uses, since every rank must run it.
    """
    aligned = [at for at, one in enumerate(examples) if one.photo is not None or one.tokens] or [0]
    chosen = [examples[at] for at in aligned]
    has_photo, has_text = np.array([(one.photo is not None, bool(one.tokens)) for one in chosen]).T
    photos = [one.photo for one in chosen if one.photo is not None]
    places = {
        "aligned": np.array(aligned),
        "touches_with_photo": has_photo.nonzero()[0],
        "touches_with_text": has_text.nonzero()[0],
        "photos_with_text": has_text[has_photo].nonzero()[0],
        "texts_with_photo": has_photo[has_text].nonzero()[0],
    }
    return {name: torch.from_numpy(rows) for name, rows in places.items()} | {
        "photos": torch.stack(photos or [torch.zeros(size, size, 3, dtype=torch.uint8)])[:, None],
        "tokens": [one.tokens for one in chosen if one.tokens],
    }
