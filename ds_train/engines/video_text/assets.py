"""Save and read the assets: BERT's sizes, the tokenizer, and the answers of a QA model."""

import json
import string
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tokenizers import BertWordPieceTokenizer, normalizers, pre_tokenizers

from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.util.files import read_settings
from ds_train.engines.video_text.config import MAX_OPTIONS, TextModel, VideoTextRecipe
from ds_train.task import Origins
from ds_train.toolkit.text import TextEncoderAssets, common_words

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_ANSWERS = "answers.json"


def _tokenizer_from_vocabulary(path: Path) -> BertWordPieceTokenizer:
    """Make BERT's tokenizer from its vocab.txt. It lower-cases text unless the vocabulary has capitals."""
    tokenizer = BertWordPieceTokenizer(str(path))
    is_cased = any(word[0].isupper() and word.isascii() for word in tokenizer.get_vocab() if word)
    return BertWordPieceTokenizer(str(path), lowercase=False) if is_cased else tokenizer


def _build_tokenizer(
    config: TextModel, datasets: Sequence[Dataset], needed: Sequence[str] = ()
) -> tuple[Any, dict[str, int]]:
    """Build a WordPiece tokenizer of the commonest and the `needed` words. Characters spell the rest."""
    fields = ["caption", "question", *(f"option_{number}" for number in range(MAX_OPTIONS))]
    normalizer = normalizers.BertNormalizer()
    words = common_words(datasets, fields, normalizer, pre_tokenizers.BertPreTokenizer())[: config.max_words]
    words += [word for word in map(normalizer.normalize_str, needed) if word.isalnum()]
    letters = string.ascii_lowercase + string.digits
    characters = [*letters, *string.punctuation, *(f"##{letter}" for letter in letters)]
    pieces = dict.fromkeys([*SPECIAL_TOKENS, "true", "false", *characters, *words])
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return BertWordPieceTokenizer(vocabulary), {"vocab_size": len(vocabulary)}


BERT = TextEncoderAssets(
    task="video-text",
    key="model.text.pretrained",
    noun="BERT",
    model_types=("bert",),
    sizes_file="bert.json",
    vocabulary_file="vocab.txt",
    convert=lambda _, path: _tokenizer_from_vocabulary(path),
    build=_build_tokenizer,
)


def write_assets(recipe: VideoTextRecipe, origins: Origins, folder: Path) -> None:
    """Save BERT's sizes and tokenizer, and for QA the first training set's list of answers."""
    if "qa" in recipe.objective.kind:
        if not origins.datasets:
            raise UserError("this recipe takes its answers from the data: pass data.train=DATASET")
        (folder / _ANSWERS).write_text(json.dumps({"answers": answers_of(origins.datasets[0])}))
    needed = ["option"] if "choice" in recipe.objective.kind else []
    if "open-qa" in recipe.objective.kind:  # It can only learn an answer that is one token.
        listed = (dataset.manifest.attributes.get("answers") or () for dataset in origins.datasets)
        needed += ["answer", *chain.from_iterable(listed)]
    replace(BERT, build=partial(_build_tokenizer, needed=needed)).write(recipe.model.text, origins, folder)


def answers_of(dataset: Dataset) -> list[str]:
    """Return the answers that a QA dataset's `answer` field numbers."""
    if not dataset.manifest.attributes.get("answers"):
        raise UserError(
            f"{dataset.path}: has no list of answers; open-ended QA needs 'ans2label' or 'vocab' when packing"
        )
    return dataset.manifest.attributes["answers"]


def read_answers(assets: Path) -> list[str]:
    """Return the answers that a QA model chooses from."""
    return read_settings(assets / _ANSWERS)["answers"]
