"""Write the model's texts: tokenize sentences, word the prompts, mask words, and pad it all into batches."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from data_tools.errors import BadSample, UserError
from ds_train.engines.video_text.assets import SPECIAL_TOKENS
from ds_train.task import Batch
from ds_train.toolkit.text import TOKENIZER, read_tokenizer, token_ids

# The label of a token that is not to be predicted.
UNMASKED = -1
_BLANK = re.compile(r"\[MASK\]|_{3,}")
# A sentence is cut here, before a prompt decides which of its tokens to keep.
_MAX_TOKENS = 4096


class Texts:
    """Tokenizes sentences, and pads them into batches.

    Methods that take a `length` give at most so many tokens, with [CLS] and [SEP].

    Args:
        assets: The folder with the saved tokenizer.
        length: The recipe's `inputs.text_tokens`.
        unified: Whether a text to match ends with a [MASK], where the model says "true" or "false".
    """

    def __init__(self, assets: Path, length: int, *, unified: bool) -> None:
        self._tokenizer = read_tokenizer(assets / TOKENIZER, _MAX_TOKENS)
        self.length = length
        self.unified = unified
        self.pad, self.unknown, self.start, self.end, self.mask = map(self.id_of, SPECIAL_TOKENS)

    def id_of(self, token: str) -> int:
        """Return the id of a token that the vocabulary must have."""
        token_id = self._tokenizer.token_to_id(token)
        if token_id is None:
            raise UserError(f"the tokenizer has no {token!r} token")
        return token_id

    def words(self, text: str) -> list[int]:
        """Return a text's token ids, with no special ones around them."""
        return token_ids(self._tokenizer, text, add_special_tokens=False)

    def single_token(self, text: str) -> int:
        """Return the id of a text that is one known token, and otherwise `UNMASKED`."""
        words = self.words(text)
        return words[0] if len(words) == 1 and words[0] != self.unknown else UNMASKED

    def decode(self, tokens: Sequence[int]) -> str:
        """Write token ids as text. WordPiece parts "man's" and "t-shirt", so those are joined again."""
        return re.sub(r" ?(['-]) ?", r"\1", self._tokenizer.decode(list(tokens)))

    def encode(self, text: str, length: int | None = None) -> np.ndarray:
        """Return `[CLS] text [SEP]`."""
        return self._enclosed(self.words(text)[: (length or self.length) - 2])

    def question(self, text: str, length: int) -> np.ndarray:
        """Return `[CLS] question answer: [MASK] [SEP]`, or a sentence with [MASK] in its blank.

        A long text keeps the words around its [MASK], and a long question its beginning.
        """
        parts = _BLANK.split(text)
        if len(parts) > 2:
            raise BadSample(f"the sentence has {len(parts) - 1} blanks, and only one can be filled in")
        if len(parts) == 1:
            prompt = [*self.words("answer:"), self.mask]
            (question,) = _shortened([self.words(text)], length, len(prompt))
            return self._enclosed([*question, *prompt])
        before, after = _shortened([self.words(parts[0])[::-1], self.words(parts[1])], length, 1)
        return self._enclosed([*before[::-1], self.mask, *after])

    def choice(self, question: str, options: Sequence[str], length: int) -> np.ndarray:
        """Return `[CLS] question [SEP] option 0: … [SEP] option 1: … [MASK] [SEP]`. No option is lost."""
        labels = [[self.end, *self.words(f"option {number}:")] for number in range(len(options))]
        parts = [self.words(text) for text in (question, *options)]
        tokens, *answers = _shortened(parts, length, sum(map(len, labels)) + 1)
        for label, answer in zip(labels, answers, strict=True):
            tokens += label + answer
        return self._enclosed([*tokens, self.mask])

    def statement(self, question: str, option: str, length: int) -> np.ndarray:
        """Return `[CLS] question option [SEP]`, to be matched with a video."""
        first, second = _shortened([self.words(question), self.words(option)], length, 0)
        return self._enclosed(first + second)

    def _enclosed(self, words: list[int]) -> np.ndarray:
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
        arrays = {"tokens": tokens, "text_mask": real, "positions": positions[None]}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def batch_to_match(self, encoded: Sequence[np.ndarray]) -> Batch:
        """Make a `batch`. The unified variant appends a [MASK], numbered as if it followed full padding."""
        batch = self.batch(encoded)
        if not self.unified:
            return batch
        appended = {"tokens": self.mask, "text_mask": True, "positions": self.length}
        return {
            name: torch.nn.functional.pad(batch[name], (0, 1), value=last) for name, last in appended.items()
        }


def _shortened(parts: list[list[int]], length: int, prompt_tokens: int) -> list[list[int]]:
    """Cut the ends off the longest parts, until they fit in `length` beside the prompt, [CLS] and [SEP]."""
    room = length - 2 - prompt_tokens
    kept = [min(len(part), length) for part in parts]
    least = sum(map(bool, kept))
    if room < least:
        raise BadSample(f"the text needs {length - room + least} tokens or more; raise inputs.text_tokens")
    while sum(kept) > room:
        kept[kept.index(max(kept))] -= 1
    return [part[:count] for part, count in zip(parts, kept, strict=True)]


def mask_words(
    tokens: np.ndarray, probability: float, texts: Texts, rng: np.random.Generator, *, with_end: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Replace each known word, and `with_end` the [SEP], by [MASK] with the given probability.

    Returns:
        The tokens, and their labels: the true token where one was masked, and `UNMASKED` elsewhere.
    """
    is_word = (tokens != texts.start) & (tokens != texts.unknown) & (with_end | (tokens != texts.end))
    hidden = is_word & (rng.random(len(tokens)) < probability)
    return np.where(hidden, texts.mask, tokens), np.where(hidden, tokens, UNMASKED)


def mlm_targets(labels: Sequence[np.ndarray], candidates: int, length: int) -> Batch:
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
