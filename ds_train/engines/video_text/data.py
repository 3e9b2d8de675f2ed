"""Samples to batches: choosing frames, cropping, masking words and drawing negatives."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_tools.errors import BadSample
from data_tools.reader import Sample
from ds_train.data import transforms
from ds_train.engines.video_text.config import Inputs
from ds_train.engines.video_text.text import Texts
from ds_train.task import Batch

UNMASKED = -1


@dataclass
class Example:
    # Each clip's frames, as uint8 [size, size, 3]. There are several clips only in multi-clip testing.
    clips: list[list[Tensor]]
    tokens: np.ndarray
    # The true token at each masked position.
    labels: np.ndarray
    answer: int = -1


def pick_frames(stored: int, count: int, start: int | None = None) -> list[int]:
    """Evenly spaced frames, over the whole video or from `start`. Short videos repeat frames."""
    first, last = 0, stored - 1
    if start is not None:
        first, last = start, min(start + (count - 1) * start_choices(stored, count), last)
    if count == 1:
        return [round((first + last) / 2)]
    return [round(first + (last - first) * at / (count - 1)) for at in range(count)]


def start_choices(stored: int, count: int) -> int:
    return math.ceil(stored / count)


def load_clips(
    sample: Sample, inputs: Inputs, rng: np.random.Generator, training: bool
) -> list[list[Tensor]]:
    if not (stored := sample.frame_count):
        raise BadSample("the sample has no frames")
    count = 1 if sample.group == "stills" else inputs.frames
    choices = start_choices(stored, count)
    starts = [int(rng.integers(choices))] if training else range(choices) if inputs.multi_clip else [None]
    clips = [pick_frames(stored, count, start) for start in starts]

    needed = sorted({frame for clip in clips for frame in clip})
    positions = rng.random(len(needed) if inputs.crop == "frame" else 1)
    squares = {}
    for at, (frame, image) in enumerate(zip(needed, sample.pictures(needed), strict=True)):
        if inputs.crop == "pad":
            squares[frame] = pad_to_square(image, inputs.size)
        elif training:
            squares[frame] = transforms.random_crop(image, inputs.size, positions[at % len(positions)])
        else:
            squares[frame] = transforms.centre_crop(image, inputs.size)
    return [[squares[frame] for frame in clip] for clip in clips]


def pad_to_square(pixels: np.ndarray, size: int) -> Tensor:
    """The whole image, centred on black."""
    image = Image.fromarray(pixels)
    width, height = (max(1, round(size * length / max(image.size))) for length in image.size)
    square = Image.new("RGB", (size, size))
    square.paste(
        image.resize((width, height), Image.Resampling.BILINEAR), ((size - width) // 2, (size - height) // 2)
    )
    return torch.from_numpy(np.array(square))


def mask_words(
    tokens: np.ndarray, probability: float, texts: Texts, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens with some words hidden, and the labels."""
    is_word = (tokens != texts.start) & (tokens != texts.end) & (tokens != texts.unknown)
    hidden = is_word & (rng.random(len(tokens)) < probability)
    return np.where(hidden, texts.mask, tokens), np.where(hidden, tokens, UNMASKED)


def draw_candidates(size: int, count: int, rng: np.random.Generator) -> Tensor:
    """For each video, its own text and then up to `count - 1` distinct others."""
    offsets = 1 + rng.random((size, size - 1)).argsort(axis=1)[:, : count - 1]
    return torch.from_numpy((np.arange(size)[:, None] + np.pad(offsets, ((0, 0), (1, 0)))) % size)


def stack_frames(examples: list[Example]) -> Batch:
    clips = [clip for example in examples for clip in example.clips]
    frames = torch.stack([frame for clip in clips for frame in clip]).unflatten(0, (len(clips), -1))
    return {"frames": frames, "clip_counts": [len(example.clips) for example in examples]}


def mlm_targets(labels: list[np.ndarray], candidates: int, length: int) -> Batch:
    """Where each masked word lies among the fused texts of all pairs. A video's own text is its first."""
    places = [
        video * candidates * length + np.flatnonzero(row != UNMASKED) for video, row in enumerate(labels)
    ]
    flat = np.concatenate(labels)
    return {
        "masked_at": torch.from_numpy(np.concatenate(places)),
        "mlm_labels": torch.from_numpy(flat[flat != UNMASKED]),
    }
