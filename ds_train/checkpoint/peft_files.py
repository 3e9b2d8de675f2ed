"""Lay a LoRA run's adapters out so that peft's `PeftModel.from_pretrained` opens them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from data_tools.errors import UserError
from data_tools.util.files import read_settings
from ds_train.checkpoint.adapters import (
    LORA_A,
    LORA_B,
    SavedLora,
    adapted_layers,
    is_adapter,
    merge,
    plain_name,
)
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.transformers_files import DESCRIPTION
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.tensors.formats.checks import never
from ds_train.tensors.stored import StoredTensor

ADAPTER_CONFIG = "adapter_config.json"
_PEFT_PREFIX = "base_model.model."


def as_peft(
    saved: SavedModel, stored: Mapping[str, StoredTensor], lora: SavedLora
) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """Choose what a LoRA run has trained, and name it as peft does.

    Names are relative to the transformers model, if the task's model is one, and else to the task's model.

    Args:
        saved: The run's checkpoint.
        stored: Its state dict.

    Returns:
        The contents of `adapter_model.safetensors` and of `adapter_config.json`.
    """
    description = read_settings(saved.assets / DESCRIPTION) if (saved.assets / DESCRIPTION).is_file() else {}
    prefix = description.get("prefix", "")
    whole_modules = _trained_modules(saved, stored)
    inside_whole = tuple(f"{module}." for module in whole_modules)
    layers = [layer for layer in adapted_layers(stored) if not layer.startswith(inside_whole)]
    if not layers or prefix.rstrip(".") in whole_modules:
        raise UserError(
            f"{saved.path}: peft saves whole modules, and here a parameter that trained in full belongs to "
            "the module around all adapters. Export the merged model, without --adapter."
        )

    # peft gives no adapter to a layer inside a module that it saves whole, so those are merged.
    tensors = {name: tensor for name, tensor in merge(stored, lora).items() if name.startswith(inside_whole)}
    for layer in layers:
        tensors[f"{layer}.lora_A.weight"] = stored[layer + LORA_A]
        tensors[f"{layer}.lora_B.weight"] = stored[layer + LORA_B]
    architecture = description.get("config", {}).get("architectures", [""])[0]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if architecture.endswith(("CausalLM", "LMHeadModel")) else None,
        "base_model_name_or_path": lora.facts.base_model if description else None,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": _target_modules(layers, stored, prefix),
        "modules_to_save": [module.removeprefix(prefix) for module in whole_modules] or None,
        "fan_in_fan_out": set(layers) <= set(lora.facts.transposed_layers),
        "bias": "none",
        "inference_mode": True,
    }
    return {_PEFT_PREFIX + name.removeprefix(prefix): tensor for name, tensor in tensors.items()}, config


def _trained_modules(saved: SavedModel, stored: Mapping[str, StoredTensor]) -> list[str]:
    """Name the outermost modules whose own tensors have changed: by training, or as running statistics."""
    trained = {stored[name] for name in ZeroCheckpoint(saved.path, never).optimizer}
    modules = {
        plain_name(name).rpartition(".")[0]
        for name, tensor in stored.items()
        if (tensor in trained and not is_adapter(name)) or name.endswith(".running_mean")
    }
    inside_another = tuple(f"{module}." for module in modules)
    return sorted(module for module in modules if not module.startswith(inside_another))


def _target_modules(layers: Collection[str], names: Collection[str], prefix: str) -> list[str] | str:
    """Describe exactly these layers to peft, which takes a list of name endings or a regular expression.

    Args:
        names: Those of all the model's tensors.
        prefix: What a wrapper has put before every name.
    """
    endings = {layer.rpartition(".")[2] for layer in layers}
    paths = [plain_name(name).split(".") for name in names]
    with_ending = {
        ".".join(path[: depth + 1]) for path in paths for depth, part in enumerate(path) if part in endings
    }
    if with_ending == set(layers) and not any(ending.isdigit() for ending in endings):
        return sorted(endings)
    return "|".join(re.escape(layer.removeprefix(prefix)) for layer in layers)
