"""Make, save and use a task's tokenizer, and the sizes of the text encoder that reads its tokens."""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from data_tools.util.files import read_text
from ds_train.modeling.hub import MAX_TOKENIZER_BYTES, pretrained_file
from ds_train.task import Origins, own_asset
from ds_train.toolkit.sizes import pretrained_sizes, read_sizes, save_sizes, transformer_sizes

__all__ = [
    "TOKENIZER",
    "TextEncoderAssets",
    "bpe_tokenizer",
    "common_words",
    "read_tokenizer",
    "text_field",
    "token_ids",
    "word_tokenizer",
]

# The tokenizer's file, among a run's assets and in a pretrained model.
TOKENIZER = "tokenizer.json"
# How many samples of each dataset a new vocabulary is made from.
_VOCABULARY_ROWS = 4096
_ENCODER_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "max_position_embeddings",
    "type_vocab_size",
    "layer_norm_eps",
    "pad_token_id",
)


@dataclass(frozen=True)
class TextEncoderAssets:
    """The saved sizes and tokenizer of a BERT-like encoder.

    Attributes:
        task: The task's name, for messages.
        key: The recipe key that names the pretrained encoder, for messages.
        noun: What the encoder must be, such as "BERT", for messages.
        model_types: The values of `model_type` that a pretrained encoder may have.
        sizes_file: The name under which its sizes are saved.
        vocabulary_file: The file that a pretrained encoder has if it has no `tokenizer.json`.
        convert: Makes a tokenizer from the encoder's name and the path of that file.
        build: Makes a tokenizer from the recipe's section and the training sets. It also returns the sizes
            that the section does not give, such as `vocab_size`.
    """

    task: str
    key: str
    noun: str
    model_types: tuple[str, ...]
    sizes_file: str
    vocabulary_file: str
    convert: Callable[[str, Path], Any]
    build: Callable[[Any, Sequence[Dataset]], tuple[Any, dict[str, int]]]

    def write(self, section: Any, origins: Origins, assets: Path) -> None:
        """Save those of the run that this one starts from, or else of the pretrained encoder, or new ones.

        Args:
            section: The recipe's section for the encoder, with `pretrained`, `width`, `layers` and `heads`.
            origins: What `Engine.write_assets` was given.
            assets: The folder to write to.
        """
        if origins.inherited:
            sizes = read_sizes(origins.inherited, self.sizes_file, self.task)
            shutil.copyfile(own_asset(origins.inherited, TOKENIZER, self.task), assets / TOKENIZER)
        elif section.pretrained:
            sizes = pretrained_sizes(self.key, section.pretrained, self.noun, *self.model_types)
            path = pretrained_file(self.key, section.pretrained, TOKENIZER, self.vocabulary_file)
            if path.name == TOKENIZER:
                shutil.copyfile(path, assets / TOKENIZER)
            else:
                self.convert(section.pretrained, path).save(str(assets / TOKENIZER))
        elif origins.datasets:
            tokenizer, sizes = self.build(section, origins.datasets)
            sizes |= transformer_sizes(section)
            tokenizer.save(str(assets / TOKENIZER))
        else:
            raise UserError("this recipe takes its vocabulary from the data: pass data.train=DATASET")
        save_sizes(assets, self.sizes_file, sizes)

    def config_arguments(self, assets: Path, dropout: float) -> dict[str, Any]:
        """Return the arguments of the encoder's transformers config.

        Only sizes are taken from the saved file, since its other settings could name code to run.
        """
        saved = read_sizes(assets, self.sizes_file, self.task)
        return {key: saved[key] for key in _ENCODER_KEYS if key in saved} | {
            "hidden_dropout_prob": dropout,
            "attention_probs_dropout_prob": dropout,
            "attn_implementation": "sdpa",
        }


def read_tokenizer(path: Path, max_tokens: int) -> Any:
    """Open a saved `tokenizers.Tokenizer`, set to cut a text at `max_tokens` and never to pad it."""
    text = read_text(path, MAX_TOKENIZER_BYTES)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path}: not a readable tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return tokenizer


def token_ids(tokenizer: Any, text: str, *, add_special_tokens: bool = True) -> list[int]:
    """Encode a text. A special token's name in it, such as "[MASK]", is read as ordinary text."""
    tokenizer.encode_special_tokens = True  # Set on every call, because pickling for a worker forgets it.
    return tokenizer.encode(_without_surrogates(text), add_special_tokens=add_special_tokens).ids


def text_field(sample: Sample, field: str) -> str:
    """Return a sample's field as text, or "" if it has none or is damaged. The loader reports the damage."""
    try:
        return str(sample.fields.get(field) or "")
    except BadSample:
        return ""


def common_words(
    datasets: Sequence[Dataset], fields: Sequence[str], normalizer: Any, pre_tokenizer: Any
) -> list[str]:
    """List the words of up to 4,096 evenly spread samples of each dataset, commonest first.

    Args:
        datasets: The training sets.
        fields: The fields that hold text.
        normalizer: One of `tokenizers.normalizers`.
        pre_tokenizer: One of `tokenizers.pre_tokenizers`, which splits a text into words.
    """
    counts = Counter[str]()
    for dataset in datasets:
        for sample in dataset.samples(dataset.spread(_VOCABULARY_ROWS), fields_only=True):
            text = _without_surrogates(" ".join(text_field(sample, field) for field in fields))
            counts.update(word for word, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(text)))
    return sorted(counts, key=lambda word: (-counts[word], word))


def word_tokenizer(datasets: Sequence[Dataset], size: int, reserved: Sequence[str] = ()) -> Tokenizer:
    """Build a tokenizer of whole lower-case words from the datasets' captions.

    Args:
        datasets: The training sets.
        size: The number of ids. The first is for unknown words, and the last two start and end each text.
        reserved: Tokens that take the ids from 1 on, before the commonest words.
    """
    normalizer = normalizers.Lowercase()
    pre_tokenizer = pre_tokenizers.Whitespace()
    words = ["<unknown>", *reserved, *common_words(datasets, ["caption"], normalizer, pre_tokenizer)]
    vocabulary = {word: index for index, word in enumerate(words[: size - 2])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, words[0]))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing(
        "start $A end", special_tokens=[("start", size - 2), ("end", size - 1)]
    )
    return tokenizer


def bpe_tokenizer(tokenizer_type: Any, key: str, model: str, path: Path) -> Tokenizer:
    """Load a pretrained byte-pair tokenizer, in the form that `read_tokenizer` opens once it is saved.

    Args:
        tokenizer_type: Its class in transformers, such as `RobertaTokenizer`.
        key: The recipe's key for the model, for messages.
        model: A folder, or a model on Hugging Face.
        path: The model's `tokenizer.json`, or its `vocab.json`, whose `merges.txt` is then fetched too.
    """
    if path.name != TOKENIZER:
        pretrained_file(key, model, "merges.txt")
    return tokenizer_type.from_pretrained(path.parent).backend_tokenizer


def _without_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON allows and tokenizers refuse."""
    return text.encode(errors="replace").decode()
