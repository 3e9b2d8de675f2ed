"""Decode and augment touches and photos, and stack them into micro-batches, in the loader's workers."""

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
# The groups of evaluation batches that hold touch alone, and the groups of samples that they are made from.
TOUCH_ONLY = {"still": "stills", "clip": "clips"}


class Touch(NamedTuple):
    """A still or a clip as uint8 [frames, size, size, 3], with its row of the sensor table."""

    frames: Tensor
    sensor: int
    jitter: colours.Jitter | None


@dataclass
class Example:
    """One decoded sample."""

    # A single touch, a triplet, or the fingers of a grasp.
    touches: list[Touch]
    fields: dict[str, Any] = field(default_factory=dict)
    photo: Tensor | None = None
    tokens: tuple[int, ...] = ()
    # The patches that the masked pass sees.
    kept: np.ndarray | None = None


def window(sample: Sample, rng: np.random.Generator, *, training: bool) -> list[int]:
    """Choose four consecutive frames: at random in training, and else the middle ones.

    A still is the last of the four. A short clip repeats its last frame.
    """
    count = sample.frame_count
    if not count:
        raise BadSample("it has no frames")
    spare = max(0, count - CLIP_FRAMES)
    start = int(rng.integers(spare + 1)) if training and spare else spare // 2
    return [min(start + index, count - 1) for index in range(CLIP_FRAMES)]


def load_touch(
    sample: Sample, positions: Sequence[int], sensor: int, size: int, augment: str, rng: np.random.Generator
) -> Touch:
    """Decode some of a sample's frames as squares, and flip them at random unless `augment` is "off".

    Args:
        sample: The dataset's sample.
        positions: Which frames to decode.
        sensor: The row of the sensor table.
        size: The side of the squares.
        augment: "full", "light" or "off". The colour jitter is only drawn here.
        rng: The sample's generator.
    """
    frames = torch.stack([stretch(pixels, size) for pixels in sample.pictures(positions)])
    if augment == "off":
        return Touch(frames, sensor, None)
    axes = [axis for axis in (1, 2) if rng.random() < 0.5]
    return Touch(frames.flip(axes) if axes else frames, sensor, colours.draw(augment, rng))


def load_photo(sample: Sample, size: int, augment: str, rng: np.random.Generator) -> Tensor | None:
    """Decode a sample's photo, if it has one, as uint8 [size, size, 3]. Augmenting rotates and flips it."""
    if not sample.photo:
        return None
    pixels = pictures.decode(sample.read([sample.photo])[0])
    if augment != "off":
        pixels = np.asarray(Image.fromarray(pixels).rotate(rng.uniform(-_PHOTO_DEGREES, _PHOTO_DEGREES)))
    square = resized_crop(pixels, size, size, None, Image.Resampling.BICUBIC)
    return square.flip(1) if augment != "off" and rng.random() < 0.5 else square


def stack_touches(examples: Sequence[Example]) -> Batch:
    """Stack every example's first touch, then every second one, and so on.

    Returns:
        `touch` as uint8 [touches, frames, size, size, 3], `sensors` as [touches], and the `fields`.
        If the examples have them, also `kept` as [examples, visible patches], and the colour jitter.
    """
    touches = [
        touch for same in zip(*(example.touches for example in examples), strict=True) for touch in same
    ]
    batch: Batch = {
        "touch": torch.stack([touch.frames for touch in touches]),
        "sensors": torch.tensor([touch.sensor for touch in touches]),
        "fields": [example.fields for example in examples],
    }
    kept = [example.kept for example in examples if example.kept is not None]
    if kept:
        batch["kept"] = torch.from_numpy(np.stack(kept))
    jitters = [touch.jitter for touch in touches if touch.jitter]
    return batch | colours.collate(jitters) if jitters else batch


def stack_pairs(examples: Sequence[Example], size: int) -> Batch:
    """Stack the photos and captions, and say which rows pair up in each contrastive term.

    Only touches with a photo or a caption are embedded. A tower with no input at all gets one that no term
    uses, since every rank must run it.

    Returns:
        `photos` as uint8 [photos, 1, size, size, 3], `tokens`, `aligned` (the touches to embed),
        and for each `X_with_Y`, the rows among the embedded X whose sample also has a Y.
    """
    aligned = [
        index for index, example in enumerate(examples) if example.photo is not None or example.tokens
    ] or [0]
    chosen = [examples[index] for index in aligned]
    has_photo, has_text = np.array(
        [(example.photo is not None, bool(example.tokens)) for example in chosen]
    ).T
    photos = [example.photo for example in chosen if example.photo is not None]
    rows_by_name = {
        "aligned": np.array(aligned),
        "touches_with_photo": has_photo.nonzero()[0],
        "touches_with_text": has_text.nonzero()[0],
        "photos_with_text": has_text[has_photo].nonzero()[0],
        "texts_with_photo": has_photo[has_text].nonzero()[0],
    }
    return {name: torch.from_numpy(rows) for name, rows in rows_by_name.items()} | {
        "photos": torch.stack(photos or [torch.zeros(size, size, 3, dtype=torch.uint8)])[:, None],
        "tokens": [example.tokens for example in chosen if example.tokens],
    }
