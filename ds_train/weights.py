"""Decide where each parameter's first value comes from: a file, or the seed and its name."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from data_tools.errors import UserError
from ds_train.checkpoint.formats.weight_files import open_tensors
from ds_train.checkpoint.saved import SavedModel
from ds_train.frozen import shapes_of
from ds_train.task import Engine, WeightFile
from ds_train.tensors import Shapes, StoredTensor, check_fit, matches

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_REPLACE = "To start some of them afresh, such as a new head, list them in init.replace."


@dataclass(frozen=True)
class FirstModel:
    """A model as a job starts, before its parameters take any memory."""

    # On the CPU. Its buffers and plain tensors hold their first values; its parameters hold none yet.
    module: nn.Module
    # Computes the whole first value of a parameter, by name, in fp32.
    value: Callable[[str], torch.Tensor]


def first_model(engine: Engine[Any], checkpoint: Mapping[str, StoredTensor] | None = None) -> FirstModel:
    """Build the model that a job starts from: a checkpoint's, or else a new run's."""
    shapes = model_shapes(engine)
    stored = starting_weights(engine) if checkpoint is None else checkpoint
    module = engine.build_model()
    load_buffers(module, stored)
    return FirstModel(module, lambda name: initial_value(engine, stored, name, shapes[name]))


def empty_model(engine: Engine[Any]) -> nn.Module:
    """Build the model with its parameters on the meta device, and everything else on the CPU."""
    model = engine.build_model()
    for parameter in model.parameters():
        empty = nn.Parameter(parameter.to("meta"), requires_grad=parameter.requires_grad)
        torch.utils.swap_tensors(parameter, empty)
    return model


def starting_weights(
    engine: Engine[Any], remedy: str = _REPLACE, adapt: bool = True
) -> dict[str, StoredTensor]:
    """The tensors that files supply for a new run. They stay on disk until they are read."""
    init, shapes = engine.recipe.init, model_shapes(engine)
    weights: dict[str, StoredTensor] = {}
    offers: list[tuple[Path, dict[str, StoredTensor], tuple[str, ...] | None]]
    if init.weights:
        parent = SavedModel.find(init.weights)
        offers = [(parent.path, parent.weights(), ("",))]
    else:
        offers = [(file.path, _open(file), file.covers) for file in engine.pretrained()]
    parts = {_part(name) for name in shapes}
    for path, found, covers in offers:
        tensors = engine.adapt(found, open_tensors) if adapt else found
        if unused := sorted({_part(name) for name in tensors} - parts):
            log.info("%s: this model has no %s, so those weights are left out", path, " or ".join(unused))
        kept = {name: tensors[name] for name in _not_replaced(tensors, init.replace) if _part(name) in parts}
        prefixes = tuple(kept) if covers is None else covers
        wanted = {
            name: shapes[name] for name in _not_replaced(shapes, init.replace) if name.startswith(prefixes)
        }
        check_fit(path, kept, wanted, remedy)
        weights.update(kept)
    return weights


def _open(file: WeightFile) -> dict[str, StoredTensor]:
    if not file.path.is_file():
        names = ", ".join(f"{prefix}*" for prefix in file.covers or [""])
        raise UserError(
            f"{file.path}: no such file. It must supply {names}. "
            f"Point {file.key} at it, or set {file.key}=null to start those weights at random."
        )
    return file.convert(open_tensors(file.path))


def _part(name: str) -> str:
    return name.partition(".")[0]


def _not_replaced(names: Iterable[str], patterns: tuple[str, ...]) -> list[str]:
    return [name for name in names if not matches(name, patterns)]


def initial_value(
    engine: Engine[Any], stored: Mapping[str, StoredTensor], name: str, shape: tuple[int, ...]
) -> torch.Tensor:
    if name in stored:
        return torch.tensor(stored[name].whole())
    return engine.fresh_value(name, shape)


def model_shapes(engine: Engine[Any]) -> Shapes:
    return shapes_of(engine.build_model)


def set_precision(model: nn.Module, precision: str) -> None:
    """Buffers stay fp32, as they do under DeepSpeed."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPES[precision])


def whole_model(engine: Engine[Any], stored: Mapping[str, StoredTensor]) -> nn.Module:
    """An ordinary model with these weights, for use without DeepSpeed."""
    model = engine.build_model()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(initial_value(engine, stored, name, tuple(parameter.shape)))
    load_buffers(model, stored)
    return model


def load_buffers(model: nn.Module, stored: Mapping[str, StoredTensor]) -> None:
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.copy_(torch.tensor(stored[name].whole()))
