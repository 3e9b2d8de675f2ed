"""For engines that fine-tune a whole transformers model. `kind` is one of its Auto classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.initialization import no_init_weights
from transformers.utils import logging

from ds_train.hub import pretrained_file, pretrained_weights
from ds_train.task import WeightFile
from ds_train.tensors import StoredTensor, in_memory


def write_config(key: str, name: str, assets: Path, **changes: Any) -> None:
    """`name` is a folder or a model on Hugging Face, and `key` the recipe's key for it."""
    _config(pretrained_file(key, name, "config.json").parent, **changes).save_pretrained(assets)


def blank_model(kind: Any, assets: Path) -> Any:
    with no_init_weights():  # The core sets every value, and ZeRO-3 could not run these initialisers.
        model = kind.from_config(_config(assets), dtype=torch.float32, trust_remote_code=False)
    model.tie_weights()
    return model


def weights_for(kind: Any, key: str, name: str, assets: Path) -> WeightFile:
    """What the file lacks or has in another shape, such as a new head, starts afresh."""
    path = pretrained_weights(key, name)

    def convert(_: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        # Only transformers knows how its files' names map to those of today's modules.
        logging.disable_progress_bar()
        logging.set_verbosity_error()
        model, report = kind.from_pretrained(
            path.parent,
            config=_config(assets),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            trust_remote_code=False,
        )
        fresh = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        return {name: in_memory(one.numpy()) for name, one in model.state_dict().items() if name not in fresh}

    return WeightFile(key, path, None, convert)


def _config(folder: Path, **changes: Any) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes)
    config._attn_implementation = None  # A file could name a kernel to download and run.
    return config
