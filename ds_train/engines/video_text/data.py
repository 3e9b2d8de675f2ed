"""Choose a video's frames, crop them, and stack them into batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_tools.errors import BadSample
from ds_train.data import transforms
from ds_train.engines.video_text.config import Inputs, Kind
from ds_train.task import Batch


@dataclass
class Example:
    """One decoded sample."""

    # Each clip's frames, as uint8 [size, size, 3]. There are several clips only in multi-clip testing.
    clips: list[list[Tensor]]
    # What each of its objectives prepared.
    texts: dict[Kind, Any]


class Footage(Protocol):
    """A video or a picture: a dataset's `Sample`, or a plain file."""

    @property
    def group(self) -> str: ...

    @property
    def frame_count(self) -> int: ...

    def pictures(self, positions: Sequence[int], short_side: int | None = None) -> list[np.ndarray]: ...


def pick_frames(stored: int, count: int, start: int | None = None) -> list[int]:
    """Choose `count` evenly spaced frames of a video's `stored` ones. A short video repeats frames.

    Args:
        stored: How many frames the video has.
        count: How many to choose.
        start: The first frame, below `start_choices(stored, count)`. Without it, they span the whole video.
    """
    first = start or 0
    last = stored - 1
    if start is not None:
        last = min(start + (count - 1) * start_choices(stored, count), last)
    if count == 1:
        return [round((first + last) / 2)]
    return [round(first + (last - first) * index / (count - 1)) for index in range(count)]


def start_choices(stored: int, count: int) -> int:
    """Count the frames at which a clip may start. This is also the stride between its frames."""
    return math.ceil(stored / count)


def pick_clips(
    sample: Footage, inputs: Inputs, rng: np.random.Generator, *, training: bool
) -> list[list[int]]:
    """Choose each clip's frames: a random clip in training, and else the whole span or every start."""
    stored = sample.frame_count
    if not stored:
        raise BadSample("the sample has no frames")
    count = 1 if sample.group == "stills" else inputs.frames
    choices = start_choices(stored, count)
    if training:
        return [pick_frames(stored, count, int(rng.integers(choices)))]
    if inputs.multi_clip:
        return [pick_frames(stored, count, start) for start in range(choices)]
    return [pick_frames(stored, count)]


def load_clips(
    sample: Footage, inputs: Inputs, rng: np.random.Generator, *, training: bool
) -> list[list[Tensor]]:
    """Decode and crop the clips that `pick_clips` chooses. Training decodes large JPEGs at a reduced size.

    Returns:
        Each clip's frames, as uint8 [size, size, 3].
    """
    clips = pick_clips(sample, inputs, rng, training=training)
    needed = sorted({frame for clip in clips for frame in clip})
    positions = rng.random(len(needed) if inputs.crop == "frame" else 1)
    images = sample.pictures(needed, inputs.size if training else None)
    squares = {}
    for index, (frame, image) in enumerate(zip(needed, images, strict=True)):
        if inputs.crop == "pad":
            squares[frame] = pad_to_square(image, inputs.size)
        elif training:
            squares[frame] = transforms.random_crop(image, inputs.size, positions[index % len(positions)])
        else:
            squares[frame] = transforms.centre_crop(image, inputs.size)
    return [[squares[frame] for frame in clip] for clip in clips]


def pad_to_square(pixels: np.ndarray, size: int) -> Tensor:
    """Fit a whole image into the centre of a black square, as uint8 [size, size, 3]."""
    image = Image.fromarray(pixels)
    width, height = (max(1, round(size * length / max(image.size))) for length in image.size)
    square = Image.new("RGB", (size, size))
    square.paste(
        image.resize((width, height), Image.Resampling.BILINEAR), ((size - width) // 2, (size - height) // 2)
    )
    return torch.from_numpy(np.array(square))


def stack_frames(examples: list[Example]) -> Batch:
    """Stack all clips as `frames`, uint8 [clips, frames, size, size, 3], with each example's count."""
    clips = [clip for example in examples for clip in example.clips]
    frames = torch.stack([frame for clip in clips for frame in clip]).unflatten(0, (len(clips), -1))
    return {"frames": frames, "clip_counts": [len(example.clips) for example in examples]}
