"""RoBERTa's sizes and tokenizer: fetched or built once, then kept with the run."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.models.roberta.configuration_roberta import RobertaConfig
from transformers.models.roberta.tokenization_roberta import RobertaTokenizer

from data_tools.errors import UserError
from ds_train.engines.video_seg.config import Text, VideoSegRecipe
from ds_train.modeling.hub import encoder_sizes, new_encoder_sizes, pretrained_config, pretrained_file
from ds_train.task import Batch, Origins, own_asset
from ds_train.toolkit.text import TOKENIZER, read_tokenizer, token_ids, word_tokenizer

KEY, SIZES = "model.text.pretrained", "roberta.json"
_OTHER_SIDE = {"left": "right", "right": "left"}


def write_assets(config: Text, origins: Origins, folder: Path) -> None:
    if origins.inherited:
        for name in (SIZES, TOKENIZER):
            shutil.copyfile(own_asset(origins.inherited, name, "video-seg"), folder / name)
    elif config.pretrained:
        _copy_pretrained(config.pretrained, folder)
    elif origins.datasets:
        word_tokenizer(origins.datasets, config.vocabulary, ["<pad>"]).save(str(folder / TOKENIZER))
        (folder / SIZES).write_text(new_encoder_sizes(config.vocabulary, config, max_position_embeddings=514))
    else:
        raise UserError("this recipe takes its vocabulary from the data: pass data.train=DATASET")


def _copy_pretrained(model: str, folder: Path) -> None:
    shutil.copyfile(pretrained_config(KEY, model, "RoBERTa", "roberta", "xlm-roberta"), folder / SIZES)
    found = pretrained_file(KEY, model, TOKENIZER, "vocab.json")
    if found.name == TOKENIZER:
        shutil.copyfile(found, folder / TOKENIZER)
    else:
        pretrained_file(KEY, model, "merges.txt")
        RobertaTokenizer.from_pretrained(found.parent).backend_tokenizer.save(str(folder / TOKENIZER))


def mirrored(sentence: str) -> str:
    return re.sub(r"\b(left|right)\b", lambda found: _OTHER_SIDE[found[0]], sentence.lower())


class Sentences:
    def __init__(self, recipe: VideoSegRecipe, assets: Path) -> None:
        self.roberta: Any = RobertaConfig(**encoder_sizes(assets / SIZES, recipe.model.dropout))
        room = self.roberta.max_position_embeddings - self.roberta.pad_token_id - 1
        self._tokenizer = read_tokenizer(assets / TOKENIZER, min(recipe.inputs.text_tokens, room))

    def batch(self, sentences: Sequence[str]) -> Batch:
        rows = [torch.tensor(token_ids(self._tokenizer, " ".join(one.lower().split()))) for one in sentences]
        tokens = pad_sequence(rows, batch_first=True, padding_value=self.roberta.pad_token_id)
        return {"tokens": tokens, "text_mask": tokens != self.roberta.pad_token_id}
