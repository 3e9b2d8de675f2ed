"""What the model needs besides its weights: BERT's sizes, the tokenizer, and a QA model's answers."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from transformers.models.bert.configuration_bert import BertConfig

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from data_tools.util.files import read_settings
from ds_train.engines.video_text import text
from ds_train.engines.video_text.config import VideoTextRecipe
from ds_train.modeling.hub import encoder_sizes
from ds_train.task import own_asset
from ds_train.toolkit.tokenizers import TOKENIZER

ANSWERS = "answers.json"
_VOCABULARY_ROWS = 4096


def write_assets(
    recipe: VideoTextRecipe, datasets: Sequence[Dataset], folder: Path, inherited: Path | None
) -> None:
    needs_data = recipe.objective.kind == "qa" or not (inherited or recipe.model.text.pretrained)
    if needs_data and not datasets:
        raise UserError(
            "this recipe takes its answers or its vocabulary from the data: pass data.train=DATASET"
        )
    if inherited:
        for name in (text.BERT_CONFIG, TOKENIZER):
            shutil.copyfile(own_asset(inherited, name, recipe.task), folder / name)
    elif recipe.model.text.pretrained:
        text.copy_pretrained(recipe.model.text.pretrained, folder)
    else:
        texts = (sentence for dataset in datasets for sentence in _sentences(dataset))
        text.build_from_texts(recipe.model.text, texts, folder)
    if recipe.objective.kind == "qa":
        (folder / ANSWERS).write_text(json.dumps({"answers": answers_of(datasets[0])}))


def _sentences(dataset: Dataset) -> Iterator[str]:
    for sample in dataset.samples(dataset.spread(_VOCABULARY_ROWS), fields_only=True):
        yield from (sentence for name in ("caption", "question") if (sentence := text_of(sample, name)))


def text_of(sample: Sample, field: str) -> str:
    """Empty if the row has no such text. The loader reports damaged rows."""
    try:
        return str(sample.fields.get(field) or "")
    except BadSample:
        return ""


def answers_of(dataset: Dataset) -> list[str]:
    if not dataset.manifest.attributes.get("answers"):
        raise UserError(
            f"{dataset.path}: has no list of answers; open-ended QA needs 'ans2label' or 'vocab' when packing"
        )
    return dataset.manifest.attributes["answers"]


def read_answers(assets: Path) -> list[str]:
    return read_settings(assets / ANSWERS)["answers"]


def read_bert_config(assets: Path, dropout: float) -> Any:
    return BertConfig(**encoder_sizes(assets / text.BERT_CONFIG, dropout))
