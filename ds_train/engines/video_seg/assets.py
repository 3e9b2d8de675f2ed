"""Save and read the assets: RoBERTa's sizes and its tokenizer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from transformers.models.roberta.tokenization_roberta import RobertaTokenizer

from data_tools.reader import Dataset
from ds_train.engines.video_seg.config import Text
from ds_train.toolkit.text import TextEncoderAssets, bpe_tokenizer, word_tokenizer

_KEY = "model.text.pretrained"


def _build_tokenizer(config: Text, datasets: Sequence[Dataset]) -> tuple[Any, dict[str, int]]:
    """Build a tokenizer of the captions' commonest words. RoBERTa pads with id 1."""
    tokenizer = word_tokenizer(datasets, config.vocabulary, reserved=["<pad>"])
    return tokenizer, {"vocab_size": config.vocabulary, "max_position_embeddings": 514}


ROBERTA = TextEncoderAssets(
    task="video-seg",
    key=_KEY,
    noun="RoBERTa",
    model_types=("roberta", "xlm-roberta"),
    sizes_file="roberta.json",
    vocabulary_file="vocab.json",
    convert=partial(bpe_tokenizer, RobertaTokenizer, _KEY),
    build=_build_tokenizer,
)
