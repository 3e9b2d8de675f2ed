"""Save a network's sizes among a run's assets, and read them back.

The sizes may come from a pretrained model, from an earlier run or from the recipe. `Engine.write_assets`
chooses once and saves them, so that checkpoints and exports open without a download.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_tools.util.files import read_settings
from ds_train.modeling.hub import pretrained_config
from ds_train.task import own_asset

__all__ = ["pretrained_sizes", "read_sizes", "save_sizes", "transformer_sizes"]


def save_sizes(assets: Path, name: str, sizes: Mapping[str, Any]) -> None:
    """Write sizes as the JSON file `name` in an assets folder."""
    (assets / name).write_text(json.dumps(sizes, indent=1) + "\n")


def read_sizes(assets: Path, name: str, task: str) -> dict[str, Any]:
    """Read what `save_sizes` wrote.

    Args:
        assets: This run's assets folder, or `Origins.inherited`.
        name: The file's name.
        task: The task's name, for messages.

    Raises:
        UserError: The file is missing, so the assets belong to another task.
    """
    return read_settings(own_asset(assets, name, task))


def pretrained_sizes(key: str, model: str, noun: str, *model_types: str) -> dict[str, Any]:
    """Read the `config.json` of a pretrained transformers model.

    Args:
        key: The recipe's key for the model, for messages.
        model: A folder, or a model on Hugging Face.
        noun: What the model must be, such as "ViT", for messages.
        *model_types: The values of `model_type` that are accepted.

    Raises:
        UserError: The model cannot be found, or is of another type.
    """
    return read_settings(pretrained_config(key, model, noun, *model_types))


def transformer_sizes(section: Any) -> dict[str, Any]:
    """Turn a recipe section's `width`, `layers` and `heads` into the arguments of a transformers config."""
    return {
        "hidden_size": section.width,
        "num_hidden_layers": section.layers,
        "num_attention_heads": section.heads,
        "intermediate_size": 4 * section.width,
    }
