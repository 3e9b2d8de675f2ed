"""Lay an export out so that transformers' `from_pretrained` opens it."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import UserError
from data_tools.util.files import naming, parse_json, read_settings
from data_tools.util.tensor_types import name_of
from ds_train.tensors.stored import StoredTensor

# In the assets of a run whose model is exactly one transformers model, perhaps under a wrapper.
DESCRIPTION = "transformers.json"
_CONFIG = "config.json"
# The files of a generation config, a tokenizer and a processor.
_COMPANIONS = (
    "*config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "tekken.json",
    "*vocab*",
    "merges.txt",
    "*.codes",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*",
)


@dataclass(frozen=True)
class TransformersWeights:
    """A ds-train model's tensors as transformers stores them, with what gives the state dict back."""

    tensors: dict[str, StoredTensor]
    config: dict[str, Any]
    # What a wrapper put before every name, such as "_orig_mod.".
    prefix: str
    # Each name that is left out, with the stored tensor that it is tied to.
    tied: dict[str, str]


def as_transformers(
    assets: Path, stored: Mapping[str, StoredTensor], chosen: Mapping[str, StoredTensor]
) -> TransformersWeights | None:
    """Remove a wrapper's prefix, and the names that transformers ties to others by itself.

    Args:
        assets: The model's assets.
        stored: Its whole state dict.
        chosen: The tensors to export, which the user may have filtered and renamed.

    Returns:
        None unless `chosen` is one whole transformers model. With a config beside them, any others
        would load as a model with random weights.
    """
    if not (assets / DESCRIPTION).is_file():
        return None
    description = read_settings(assets / DESCRIPTION)
    prefix = description["prefix"]
    names = [name.removeprefix(prefix) for name in stored]
    if list(chosen) not in (list(stored), names) or not all(name.startswith(prefix) for name in stored):
        return None
    tensors = dict(zip(names, chosen.values(), strict=True))
    tied: dict[str, str] = {}
    for alias, name in description.get("tied", {}).items():
        if alias in tensors and tensors[alias] is tensors.get(name) and alias not in (name, *tied.values()):
            tied[alias] = name
            del tensors[alias]
    return TransformersWeights(tensors, description["config"], prefix, tied)


def copy_from_trainer(source: Path, folder: Path, dtype: np.dtype) -> None:
    """Copy the config and tokenizer that lie in or beside another program's checkpoint, if any do."""
    home = next((place for place in (source, source.parent) if (place / _CONFIG).is_file()), None)
    config = read_settings(home / _CONFIG, _parse_leniently) if home else {}
    if home and "model_type" in config:
        write_companions(home, folder, config, dtype)


def write_companions(source: Path, folder: Path, config: Mapping[str, Any], dtype: np.dtype) -> None:
    """Write `config`, and copy the generation config and the tokenizer or processor from `source`."""
    copy_tokenizer(source, folder)
    # from_pretrained would otherwise round the export to the type that the model was trained in.
    config = _with_dtype({**config, "dtype": None}, name_of(dtype))
    with naming(folder / _CONFIG):
        (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def copy_tokenizer(source: Path, folder: Path) -> None:
    """Copy the tokenizer or processor and the generation config, without the model's own config."""
    found = {path for pattern in _COMPANIONS for path in source.glob(pattern) if path.is_file()}
    for path in found - {source / _CONFIG}:
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        with naming(target):
            shutil.copyfile(path, target)


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Copy a config with another type, also in those of its parts, such as a vision tower."""
    changed = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            changed[key] = dtype
        elif isinstance(value, dict) and "model_type" in value:
            changed[key] = _with_dtype(value, dtype)
    return changed


def _parse_leniently(text: str, path: Path) -> Any:
    """Parse JSON, or return nothing if it is not a mapping: any program may keep a config.json."""
    try:
        content = parse_json(text, path)
    except UserError:
        return {}
    return content if isinstance(content, dict) else {}
