"""Read the LoRA adapters of a saved run, and merge them into its weights without torch."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from data_tools.util.files import read_settings
from data_tools.util.torch_files import Checker, at_once
from ds_train.checkpoint.averages import moving_average
from ds_train.checkpoint.saved import SavedModel
from ds_train.tensors.stored import CHUNK, StoredTensor

# In the assets of a run that sets `lora.rank`.
LORA_FACTS = "lora-facts.json"
# What peft puts after an adapted layer's name, for its two matrices.
LORA_A = ".lora_A.default.weight"
LORA_B = ".lora_B.default.weight"
_BASE_LAYER = re.compile(r"\.base_layer(?=\.[^.]+$)")


@dataclass(frozen=True)
class LoraFacts:
    """What a LoRA run learns about its model as it starts, and a resume or an export cannot find out."""

    # The parameters that no file supplied, such as a new head's. They train in full.
    new_parameters: list[str] = field(default_factory=list)
    # The layers whose weight is [inputs, outputs], as in GPT-2.
    transposed_layers: list[str] = field(default_factory=list)
    # The name or folder from which transformers loads the model that the run started from.
    base_model: str | None = None

    @classmethod
    def read(cls, assets: Path) -> "LoraFacts":
        """Read the facts from a run's assets. They are empty until the run has written them."""
        path = assets / LORA_FACTS
        return cls(**read_settings(path)) if path.is_file() else cls()

    def write(self, assets: Path) -> None:
        """Save the facts with a run's assets."""
        (assets / LORA_FACTS).write_text(json.dumps(asdict(self), indent=1))


@dataclass(frozen=True)
class SavedLora:
    """The LoRA settings of a saved run."""

    rank: int
    alpha: float
    dropout: float
    facts: LoraFacts


def saved_lora(saved: SavedModel) -> SavedLora | None:
    """Return the settings of a model that was trained with `lora.rank`, and None for any other."""
    if not saved.has_recipe or not (saved.assets / LORA_FACTS).is_file():
        return None
    keys = read_settings(saved.recipe)["lora"]
    alpha = keys["alpha"] or 2 * keys["rank"]
    return SavedLora(keys["rank"], alpha, keys["dropout"], LoraFacts.read(saved.assets))


def is_adapter(name: str) -> bool:
    """Whether this names one of an adapter's two matrices."""
    return name.endswith((LORA_A, LORA_B))


def plain_name(name: str) -> str:
    """Return a tensor's name in the model without adapters. For an adapter, that is its layer's weight's."""
    if is_adapter(name):
        return name.removesuffix(LORA_A).removesuffix(LORA_B) + ".weight"
    return _BASE_LAYER.sub("", name)


def adapted_layers(tensors: Mapping[str, StoredTensor]) -> list[str]:
    """Name the layers that have an adapter in this state dict."""
    return [name.removesuffix(LORA_A) for name in tensors if name.endswith(LORA_A)]


def merged_weights(
    saved: SavedModel, checker: Checker = at_once, *, ema: bool = False
) -> dict[str, StoredTensor]:
    """Open a saved model's state dict. A LoRA run's has its adapters merged, and the model's plain names.

    Args:
        ema: Whether to take the moving average of the weights.
    """
    tensors = moving_average(saved, checker) if ema else saved.weights(checker)
    lora = saved_lora(saved)
    return merge(tensors, lora) if lora else tensors


def merge(tensors: Mapping[str, StoredTensor], lora: SavedLora) -> dict[str, StoredTensor]:
    """Turn a LoRA run's state dict into that of the model without adapters. Nothing is read yet."""
    merged = {plain_name(name): tensor for name, tensor in tensors.items() if not is_adapter(name)}
    with_update = cache(_with_update)  # A layer that has two names stays one tensor.
    for layer in adapted_layers(tensors):
        merged[f"{layer}.weight"] = with_update(
            merged[f"{layer}.weight"],
            tensors[layer + LORA_A],
            tensors[layer + LORA_B],
            lora.alpha / lora.rank,
            is_transposed=layer in lora.facts.transposed_layers,
        )
    return merged


def _with_update(
    weight: StoredTensor, lora_a: StoredTensor, lora_b: StoredTensor, scale: float, *, is_transposed: bool
) -> StoredTensor:
    """Return `weight + scale * B @ A` in fp32, computed a few rows at a time as it is read."""
    width = weight.shape[1]

    def stretches(start: int, stop: int) -> Iterator[np.ndarray]:
        left, right = (matrix.whole().astype(np.float64) for matrix in (lora_b, lora_a))
        if is_transposed:
            left, right = right.T, left.T
        for first in range(start, stop, CHUNK):
            last = min(first + CHUNK, stop)
            update = left[first // width : (last - 1) // width + 1] @ right
            update = update.reshape(-1)[first % width :][: last - first]
            yield (weight.read(first, last) + scale * update).astype(np.float32)

    return StoredTensor(weight.shape, np.dtype(np.float32), stretches)
