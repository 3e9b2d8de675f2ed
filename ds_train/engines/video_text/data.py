"""Turn samples into batches: choose frames, crop them, tokenize, mask words and draw negatives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_tools.errors import BadSample, UserError
from data_tools.reader import Sample
from ds_train.data import transforms
from ds_train.engines.video_text.assets import SPECIAL_TOKENS
from ds_train.engines.video_text.config import Inputs
from ds_train.task import Batch
from ds_train.toolkit.text import TOKENIZER, read_tokenizer, token_ids

# The label of a token that is not to be predicted.
UNMASKED = -1


@dataclass
class Example:
    """One decoded sample."""

    # Each clip's frames, as uint8 [size, size, 3]. There are several clips only in multi-clip testing.
    clips: list[list[Tensor]]
    tokens: np.ndarray
    # The true token at each masked position.
    labels: np.ndarray
    answer: int = -1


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


def load_clips(
    sample: Sample, inputs: Inputs, rng: np.random.Generator, *, training: bool
) -> list[list[Tensor]]:
    """Decode and crop a sample's clips: a random one in training, and else the whole span or every start.

    Returns:
        Each clip's frames, as uint8 [size, size, 3].
    """
    stored = sample.frame_count
    if not stored:
        raise BadSample("the sample has no frames")
    count = 1 if sample.group == "stills" else inputs.frames
    choices = start_choices(stored, count)
    if training:
        clips = [pick_frames(stored, count, int(rng.integers(choices)))]
    elif inputs.multi_clip:
        clips = [pick_frames(stored, count, start) for start in range(choices)]
    else:
        clips = [pick_frames(stored, count)]

    needed = sorted({frame for clip in clips for frame in clip})
    positions = rng.random(len(needed) if inputs.crop == "frame" else 1)
    squares = {}
    for index, (frame, image) in enumerate(zip(needed, sample.pictures(needed), strict=True)):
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


def mask_words(
    tokens: np.ndarray, probability: float, texts: "Texts", rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Replace each known word with [MASK], with the given probability.

    Returns:
        The tokens, and their labels: the true token where one was masked, and `UNMASKED` elsewhere.
    """
    is_word = (tokens != texts.start) & (tokens != texts.end) & (tokens != texts.unknown)
    hidden = is_word & (rng.random(len(tokens)) < probability)
    return np.where(hidden, texts.mask, tokens), np.where(hidden, tokens, UNMASKED)


def draw_candidates(size: int, count: int, rng: np.random.Generator) -> Tensor:
    """Draw the texts to pair with each of a micro-batch's `size` videos.

    Returns:
        [size, at most `count`]: the index of the video's own text, and then of distinct others.
    """
    offsets = 1 + rng.random((size, size - 1)).argsort(axis=1)[:, : count - 1]
    return torch.from_numpy((np.arange(size)[:, None] + np.pad(offsets, ((0, 0), (1, 0)))) % size)


def stack_frames(examples: list[Example]) -> Batch:
    """Stack all clips as `frames`, uint8 [clips, frames, size, size, 3], with each example's count."""
    clips = [clip for example in examples for clip in example.clips]
    frames = torch.stack([frame for clip in clips for frame in clip]).unflatten(0, (len(clips), -1))
    return {"frames": frames, "clip_counts": [len(example.clips) for example in examples]}


def mlm_targets(labels: list[np.ndarray], candidates: int, length: int) -> Batch:
    """Locate the masked words in the model's fused texts, flattened as [videos × candidates × length].

    Only each video's own text, which is its first candidate, is predicted.

    Returns:
        `masked_at` and `mlm_labels`, both [masked words].
    """
    places = [
        video * candidates * length + np.flatnonzero(row != UNMASKED) for video, row in enumerate(labels)
    ]
    flat = np.concatenate(labels)
    return {
        "masked_at": torch.from_numpy(np.concatenate(places)),
        "mlm_labels": torch.from_numpy(flat[flat != UNMASKED]),
    }


class Texts:
    """Tokenizes sentences, and pads them into batches.

    Args:
        assets: The folder with the saved tokenizer.
        length: The most tokens in a text, with [CLS] and [SEP].
        unified: Whether each text ends with a [MASK], where the model says "true" or "false".
    """

    def __init__(self, assets: Path, length: int, *, unified: bool) -> None:
        self._tokenizer = read_tokenizer(assets / TOKENIZER, length)
        self.length = length
        self.unified = unified
        self.pad, self.unknown, self.start, self.end, self.mask = map(self.id_of, SPECIAL_TOKENS)

    def id_of(self, token: str) -> int:
        """Return the id of a token that the vocabulary must have."""
        token_id = self._tokenizer.token_to_id(token)
        if token_id is None:
            raise UserError(f"the tokenizer has no {token!r} token")
        return token_id

    def encode(self, text: str) -> np.ndarray:
        """Return a text's token ids, between [CLS] and [SEP]."""
        words = token_ids(self._tokenizer, text, add_special_tokens=False)[: self.length - 2]
        return np.array([self.start, *words, self.end], np.int64)

    def batch(self, encoded: Sequence[np.ndarray]) -> Batch:
        """Pad encoded texts to the longest of them. Padding is masked, so more would only cost time.

        Returns:
            `tokens` and `text_mask` (false on padding) as [texts, length], and `positions` as [1, length].
        """
        lengths = np.array([len(tokens) for tokens in encoded])
        positions = np.arange(lengths.max())
        real = positions < lengths[:, None]
        tokens = np.full(real.shape, self.pad, np.int64)
        tokens[real] = np.concatenate(encoded)
        if self.unified:  # The verdict is read at a [MASK] that is numbered as if it followed full padding.
            tokens = np.pad(tokens, ((0, 0), (0, 1)), constant_values=self.mask)
            real = np.pad(real, ((0, 0), (0, 1)), constant_values=True)
            positions = np.append(positions, self.length)
        arrays = {"tokens": tokens, "text_mask": real, "positions": positions[None]}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
