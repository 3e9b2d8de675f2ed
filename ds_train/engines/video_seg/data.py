"""Turn samples into batches: choose frames, resize, flip, tokenize and pad."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.models.roberta.configuration_roberta import RobertaConfig

from data_tools.errors import BadSample
from data_tools.reader import Sample
from data_tools.shards.record import KEYFRAMES
from ds_train.data import transforms
from ds_train.engines.video_seg import annotations
from ds_train.engines.video_seg.assets import ROBERTA
from ds_train.engines.video_seg.config import Inputs, Shape, VideoSegRecipe
from ds_train.engines.video_seg.warps import warped_clip
from ds_train.task import Batch
from ds_train.toolkit.text import TOKENIZER, read_tokenizer, token_ids

_OTHER_SIDE = {"left": "right", "right": "left"}


@dataclass
class Example:
    """One decoded training sample, at the model's size."""

    # uint8 [frames, height, width, 3]
    frames: np.ndarray
    # bool [frames, height, width]. A clip around a key frame has only that one's.
    masks: np.ndarray
    sentence: str
    label: int = 0

    def flipped(self) -> "Example":
        """Mirror the frames and masks, and the sentence with them."""
        return Example(self.frames[:, :, ::-1], self.masks[:, :, ::-1], mirrored(self.sentence), self.label)


def input_shape(shape: Sequence[int], inputs: Inputs) -> Shape:
    """Scale an image's shape to the largest that `inputs.short_side` and `inputs.long_side` allow."""
    height, width = shape[:2]
    scale = min(inputs.short_side / min(height, width), inputs.long_side / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def resized_frames(images: Iterable[np.ndarray], inputs: Inputs) -> tuple[np.ndarray, Shape]:
    """Resize a clip to the model's size, in training, evaluation and prediction alike.

    Returns:
        uint8 [frames, height, width, 3], and the frames' shape before.
    """
    frames = []
    shapes = set()
    for pixels in images:
        shapes.add(pixels.shape[:2])
        frames.append(transforms.resize(pixels, input_shape(pixels.shape, inputs)).numpy())
    if len(shapes) != 1:
        raise BadSample("its frames differ in size" if shapes else "the sample has no frames")
    return np.stack(frames), shapes.pop()


def around_key_frame(sample: Sample, frames: int) -> list[int]:
    """Choose `frames` positions with the key frame at `frames // 2`. The video's ends repeat."""
    start = annotations.whole_number(sample.fields, "key_frame", sample.frame_count) - frames // 2
    return [min(max(index, 0), sample.frame_count - 1) for index in range(start, start + frames)]


def load_example(sample: Sample, inputs: Inputs, rng: np.random.Generator, *, training: bool) -> Example:
    """Decode a clip, still or key frame with its masks. Training warps a still into a clip, and flips."""
    sentence = annotations.sentence_of(sample.fields)
    if sample.group == "clips":
        labelled = annotations.labelled_frames(sample)
        stored = len(labelled)
        start = int(rng.integers(max(stored - inputs.frames, 0) + 1))
        positions = [labelled[min(index, stored - 1)] for index in range(start, start + inputs.frames)]
    else:
        positions = around_key_frame(sample, inputs.frames) if sample.group == KEYFRAMES else [0]
    frames, shape = resized_frames(sample.pictures(positions), inputs)
    if sample.group == "clips":
        files = annotations.mask_files(sample, positions)
        masks = [
            annotations.object_mask(annotations.decode_objects(payload, shape), sample.fields)
            for payload in files
        ]
    else:
        masks = [annotations.still_mask(sample, shape)]
    example = Example(frames, np.stack([_resized_mask(mask, frames.shape[1:3]) for mask in masks]), sentence)
    if training and inputs.warp_stills and sample.group == "stills":
        example.frames, example.masks = warped_clip(frames[0], example.masks[0], inputs.frames, rng)
    return example.flipped() if training and inputs.flip and rng.random() < 0.5 else example


def _resized_mask(mask: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    image = Image.fromarray(mask.view(np.uint8))
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.NEAREST)) > 0


def box_of(mask: np.ndarray) -> list[float]:
    """Return the centre, width and height of a mask's extreme pixel indices, as shares of the image.

    An empty mask gives zeros.
    """
    if not mask.any():
        return [0.0] * 4
    left, right = np.flatnonzero(mask.any(axis=0))[[0, -1]] / mask.shape[1]
    top, bottom = np.flatnonzero(mask.any(axis=1))[[0, -1]] / mask.shape[0]
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def stack_frames(clips: Sequence[np.ndarray]) -> Batch:
    """Pad clips into `frames`, [clips, frames, height, width, 3]. `sizes` has their widths and heights."""
    return {
        "frames": _padded(clips),
        "sizes": torch.tensor([(clip.shape[2], clip.shape[1]) for clip in clips]),
    }


def stack_targets(examples: Sequence[Example]) -> Batch:
    """Stack what the losses compare with.

    Returns:
        `masks` as [clips, frames, height, width], `visible` as [clips, frames], `boxes` as [clips, frames, 4]
        and `labels` as [clips].
    """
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
    """Stack clips, with zeros below and to the right of the smaller ones."""
    stacked = np.zeros((len(clips), *np.max([clip.shape for clip in clips], axis=0)), clips[0].dtype)
    for place, clip in zip(stacked, clips, strict=True):
        place[:, : clip.shape[1], : clip.shape[2]] = clip
    return torch.from_numpy(stacked)


def mirrored(sentence: str) -> str:
    """Swap "left" and "right", for a flipped clip."""
    return re.sub(r"\b(left|right)\b", lambda found: _OTHER_SIDE[found[0]], sentence.lower())


class Sentences:
    """Tokenizes sentences. `roberta` is the config of the encoder that reads them."""

    def __init__(self, recipe: VideoSegRecipe, assets: Path) -> None:
        self.roberta: Any = RobertaConfig(**ROBERTA.config_arguments(assets, recipe.model.dropout))
        room = self.roberta.max_position_embeddings - self.roberta.pad_token_id - 1
        self._tokenizer = read_tokenizer(assets / TOKENIZER, min(recipe.inputs.text_tokens, room))

    def batch(self, sentences: Sequence[str]) -> Batch:
        """Return `tokens` and `text_mask` (false on padding), as [sentences, length]."""
        rows = [
            torch.tensor(token_ids(self._tokenizer, " ".join(sentence.lower().split())))
            for sentence in sentences
        ]
        tokens = pad_sequence(rows, batch_first=True, padding_value=self.roberta.pad_token_id)
        return {"tokens": tokens, "text_mask": tokens != self.roberta.pad_token_id}
