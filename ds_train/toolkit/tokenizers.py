"""Tokenizers that a run keeps among its assets."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset
from data_tools.util.files import read_text
from ds_train.modeling.hub import MAX_TOKENIZER_BYTES

TOKENIZER = "tokenizer.json"
_VOCABULARY_ROWS = 4096


def read_tokenizer(path: Path, most_tokens: int) -> Any:
    text = read_text(path, MAX_TOKENIZER_BYTES)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path}: not a readable tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.enable_truncation(most_tokens)
    return tokenizer


def token_ids(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    # A special token's name is only text. Set here because pickling for a worker forgets it.
    tokenizer.encode_special_tokens = True
    return tokenizer.encode(_sound(text), add_special_tokens=add_special_tokens).ids


def word_tokenizer(datasets: Sequence[Dataset], size: int, reserved: Sequence[str] = ()) -> Tokenizer:
    """Unknown, `reserved`, then the captions' commonest words. The last two ids are the start and the end."""
    normalizer, splitter, counts = normalizers.Lowercase(), pre_tokenizers.Whitespace(), Counter[str]()
    for dataset in datasets:
        for sample in dataset.samples(dataset.spread(_VOCABULARY_ROWS), fields_only=True):
            with suppress(BadSample):
                caption = normalizer.normalize_str(_sound(str(sample.fields.get("caption") or "")))
                counts.update(word for word, _ in splitter.pre_tokenize_str(caption))
    words = ["<unknown>", *reserved, *sorted(counts, key=lambda word: (-counts[word], word))][: size - 2]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, words[0]))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.post_processor = processors.TemplateProcessing(
        "start $A end", special_tokens=[("start", size - 2), ("end", size - 1)]
    )
    return tokenizer


def _sound(text: str) -> str:
    """JSON allows lone surrogates; tokenizers do not."""
    return text.encode(errors="replace").decode()
