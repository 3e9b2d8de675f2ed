"""BERT's configuration and WordPiece tokenizer: fetched or built once, then kept with the run."""

import shutil
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from tokenizers import BertWordPieceTokenizer
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from data_tools.errors import UserError
from ds_train.engines.video_text.config import TextModel
from ds_train.modeling.hub import new_encoder_sizes, pretrained_config, pretrained_file
from ds_train.task import Batch
from ds_train.toolkit.tokenizers import TOKENIZER, read_tokenizer, token_ids

KEY = "model.text.pretrained"
BERT_CONFIG = "bert.json"
_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def copy_pretrained(model: str, folder: Path) -> None:
    shutil.copyfile(pretrained_config(KEY, model, "BERT", "bert"), folder / BERT_CONFIG)
    vocabulary = pretrained_file(KEY, model, TOKENIZER, "vocab.txt")
    if vocabulary.name == TOKENIZER:
        shutil.copyfile(vocabulary, folder / TOKENIZER)
    else:
        BertWordPieceTokenizer(str(vocabulary)).save(str(folder / TOKENIZER))


def build_from_texts(config: TextModel, texts: Iterable[str], folder: Path) -> None:
    """The commonest words, with single characters to spell the rest. No download is needed."""
    normalizer, splitter = BertNormalizer(), BertPreTokenizer()
    counts = Counter(
        word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
    )
    words = sorted(counts, key=lambda word: (-counts[word], word))[: config.max_words]
    letters = string.ascii_lowercase + string.digits
    pieces = [
        *_SPECIAL,
        "true",
        "false",
        *letters,
        *string.punctuation,
        *(f"##{letter}" for letter in letters),
        *words,
    ]
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    BertWordPieceTokenizer(vocabulary).save(str(folder / TOKENIZER))
    (folder / BERT_CONFIG).write_text(new_encoder_sizes(len(vocabulary), config))


class Texts:
    def __init__(self, assets: Path, length: int, unified: bool) -> None:
        self._tokenizer = read_tokenizer(assets / TOKENIZER, length)
        self.length, self.unified = length, unified
        self.pad, self.unknown, self.start, self.end, self.mask = map(self.id_of, _SPECIAL)

    def id_of(self, token: str) -> int:
        if (number := self._tokenizer.token_to_id(token)) is None:
            raise UserError(f"the tokenizer has no {token!r} token")
        return number

    def encode(self, text: str) -> np.ndarray:
        words = token_ids(self._tokenizer, text, add_special_tokens=False)[: self.length - 2]
        return np.array([self.start, *words, self.end], np.int64)

    def batch(self, encoded: Sequence[np.ndarray]) -> Batch:
        """Pads only to the longest text: padding is masked, so more of it would only cost time."""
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
