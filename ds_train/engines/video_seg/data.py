"""Samples to batches: choosing frames, resizing, flipping and padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_tools.errors import BadSample
from data_tools.reader import Sample
from data_tools.shards.record import KEYFRAMES
from ds_train.data import transforms
from ds_train.engines.video_seg import truth
from ds_train.engines.video_seg.config import Inputs
from ds_train.engines.video_seg.sampling import Shape
from ds_train.engines.video_seg.text import mirrored
from ds_train.engines.video_seg.warps import warped_clip
from ds_train.task import Batch


@dataclass
class Example:
    # uint8 [frames, height, width, 3]
    frames: np.ndarray
    # bool [frames, height, width]. A clip around a key frame has only that one's.
    masks: np.ndarray
    sentence: str
    label: int = 0

    def flipped(self) -> "Example":
        return Example(self.frames[:, :, ::-1], self.masks[:, :, ::-1], mirrored(self.sentence), self.label)


def input_shape(shape: Sequence[int], inputs: Inputs) -> Shape:
    height, width = shape[:2]
    scale = min(inputs.short_side / min(height, width), inputs.long_side / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def resized_frames(pictures: Iterable[np.ndarray], inputs: Inputs) -> tuple[np.ndarray, Shape]:
    """For training, evaluation and prediction alike. Also returns their shape before."""
    frames, shapes = [], set()
    for pixels in pictures:
        shapes.add(pixels.shape[:2])
        frames.append(transforms.resize(pixels, input_shape(pixels.shape, inputs)).numpy())
    if len(shapes) != 1:
        raise BadSample("its frames differ in size" if shapes else "the sample has no frames")
    return np.stack(frames), shapes.pop()


def around_key_frame(sample: Sample, frames: int) -> list[int]:
    """The key frame comes at `frames // 2`. The video's ends repeat."""
    start = truth.whole_number(sample.fields, "key_frame", sample.frame_count) - frames // 2
    return [min(max(at, 0), sample.frame_count - 1) for at in range(start, start + frames)]


def load_example(sample: Sample, inputs: Inputs, rng: np.random.Generator, training: bool) -> Example:
    sentence, stored = truth.sentence_of(sample.fields), sample.frame_count
    if sample.group == "clips":
        start = int(rng.integers(max(stored - inputs.frames, 0) + 1))
        positions = [min(at, stored - 1) for at in range(start, start + inputs.frames)]
    else:
        positions = around_key_frame(sample, inputs.frames) if sample.group == KEYFRAMES else [0]
    frames, shape = resized_frames(sample.pictures(positions), inputs)
    if sample.group == "clips":
        files = truth.mask_files(sample, positions)
        masks = [truth.object_mask(truth.numbers_in(one, shape), sample.fields) for one in files]
    else:
        masks = [truth.still_mask(sample, shape)]
    example = Example(frames, np.stack([_resized_mask(mask, frames.shape[1:3]) for mask in masks]), sentence)
    if training and inputs.warp_stills and sample.group == "stills":
        example.frames, example.masks = warped_clip(frames[0], example.masks[0], inputs.frames, rng)
    return example.flipped() if training and inputs.flip and rng.random() < 0.5 else example


def _resized_mask(mask: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return (
        np.asarray(
            Image.fromarray(mask.view(np.uint8)).resize((shape[1], shape[0]), Image.Resampling.NEAREST)
        )
        > 0
    )


def box_of(mask: np.ndarray) -> list[float]:
    """The centre and size of the extreme pixel indices, as shares of the picture. Zeros if it is empty."""
    if not mask.any():
        return [0.0] * 4
    (left, right), (top, bottom) = (
        np.flatnonzero(mask.any(axis))[[0, -1]] / mask.shape[1 - axis] for axis in (0, 1)
    )
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def stack_frames(clips: Sequence[np.ndarray]) -> Batch:
    return {
        "frames": _padded(clips),
        "sizes": torch.tensor([(clip.shape[2], clip.shape[1]) for clip in clips]),
    }


def stack_targets(examples: Sequence[Example]) -> Batch:
    masks = _padded([example.masks for example in examples])
    return {
        "masks": masks,
        "visible": masks.flatten(2).any(dim=-1),
        "boxes": torch.tensor(
            [list(map(box_of, example.masks)) for example in examples], dtype=torch.float32
        ),
        "labels": torch.tensor([example.label for example in examples]),
    }


def _padded(clips: Sequence[np.ndarray]) -> Tensor:
    """With zeros below and to the right."""
    stacked = np.zeros((len(clips), *np.max([clip.shape for clip in clips], axis=0)), clips[0].dtype)
    for place, clip in zip(stacked, clips, strict=True):
        place[:, : clip.shape[1], : clip.shape[2]] = clip
    return torch.from_numpy(stacked)
