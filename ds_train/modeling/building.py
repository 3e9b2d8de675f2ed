"""Call a task's `build_model`: from the run's seed, and without memory for its large parameters."""

import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ds_train.config import Recipe
from ds_train.modeling import lora
from ds_train.modeling.deferred import DeferredTensors
from ds_train.modeling.refusals import check_model
from ds_train.task import Engine, WeightFile
from ds_train.tensors.stored import Shapes, StoredTensor, is_extra_state
from ds_train.util.global_generators import preserving_globals
from ds_train.util.seeds import derive_seed


@dataclass(frozen=True)
class Supply:
    """What a file has for a model, by the model's names."""

    # A table here may have fewer rows than the model's.
    tensors: dict[str, StoredTensor]
    # What the file should have supplied and cannot, with the reason.
    lacking: dict[str, str]


@dataclass(frozen=True)
class PartFile(WeightFile):
    """A file for one part of a model, which is loaded as soon as that part is built.

    Whatever `build_model` then does to the part (wrap it, copy it, add adapters or grow a table) acts on
    the pretrained values, as it would in plain PyTorch.
    """

    # The name under which `load_part` asks for it.
    part: Hashable
    read: Callable[[], Supply]


@dataclass(frozen=True)
class Source:
    """The file that a tensor's values came from, or should have come from."""

    path: Path
    lacking: str | None = None


@dataclass(frozen=True)
class BuiltModel:
    """A module on the CPU whose large parameters are placeholders. Its other tensors hold their values."""

    module: nn.Module
    deferred: DeferredTensors
    # The files that its parts were loaded from.
    loaded: Sequence[PartFile]

    def source_of(self, tensor: Tensor) -> Source | None:
        """Say which file a tensor's values came from, if any."""
        label = self.deferred.label_of(tensor)
        return label if isinstance(label, Source) else None


PartLoader = Callable[[nn.Module, Hashable], None]
_part_loader: ContextVar[PartLoader | None] = ContextVar("part_loader", default=None)


def build(engine: Engine[Any]) -> BuiltModel:
    """Build the model that a run trains: the task's own, with the adapters that the recipe asks for."""
    built = build_plain(engine)
    add_adapters(engine, built)
    return built


def build_plain(engine: Engine[Any], files: Sequence[PartFile] = (), *, defer: bool = True) -> BuiltModel:
    """Build a task's model, without adapters, from the run's seed and alike on every rank.

    Args:
        files: Offered to the parts of the model as they are built.
        defer: False builds it as plain PyTorch would, with all its memory.
    """
    deferred = DeferredTensors()
    supplies = [(file, file.read()) for file in files]
    loaded = []

    def load(model: nn.Module, part: Hashable) -> None:
        for file, supply in supplies:
            if file.part == part:
                _fill(model, file.path, supply, deferred, defer)
                loaded.append(file)

    outer = _part_loader.set(load)
    try:
        with seeded_generators(engine.recipe.run.seed), deferred if defer else nullcontext():
            module = engine.build_model()
    finally:
        _part_loader.reset(outer)
    lora.freeze(module, engine.recipe.train.freeze)
    check_model(module)
    deferred.allocate_all_but(module.parameters())
    return BuiltModel(module, deferred, loaded)


def add_adapters(engine: Engine[Any], built: BuiltModel, *, defer: bool = True) -> None:
    """Add LoRA's adapters to a plain model, from the run's seed, if the recipe has any."""
    settings = engine.recipe.active_lora
    if settings:
        # Imported here, so that nothing that peft does on import is seeded or deferred.
        import ds_train.modeling.peft_layers  # noqa: F401

        with seeded_generators(engine.recipe.run.seed), built.deferred if defer else nullcontext():
            lora.add_adapters(built.module, engine, settings)


def make_engine(engine_type: type[Engine[Any]], recipe: Recipe, assets: Path) -> Engine[Any]:
    """Make a task's engine. Whatever its constructor draws at random follows the seed, on every rank."""
    with seeded_generators(derive_seed(recipe.run.seed, "engine")):
        return engine_type(recipe, assets)


def load_part(model: nn.Module, part: Hashable) -> None:
    """Fill a newly built part of a model from the file that was offered for it, if there is one."""
    load = _part_loader.get()
    if load is not None:
        load(model, part)


def _fill(model: nn.Module, path: Path, supply: Supply, deferred: DeferredTensors, defer: bool) -> None:
    for name, tensor in tensors_of(model).items():
        if name in supply.tensors:
            stored = supply.tensors[name]
            old_rows = tensor[: stored.shape[0]] if tensor.ndim else tensor
            old_rows.copy_(placeholder(deferred, stored) if defer else read_tensor(stored))
            deferred.label(tensor, Source(path))
        elif name in supply.lacking:
            deferred.label(tensor, Source(path, supply.lacking[name]))


def empty_model(engine: Engine[Any]) -> nn.Module:
    """Build the model with its parameters on the meta device, and everything else on the CPU."""
    model = build(engine).module
    emptied = {
        parameter: nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        for parameter in model.parameters()
    }
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter in emptied:
                setattr(module, name, emptied[parameter])
    return model


def model_shapes(engine: Engine[Any]) -> Shapes:
    """The name and shape of each tensor that a checkpoint of this model holds."""
    return shapes_in(tensors_of(build(engine).module))


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters and persistent buffers, detached. Tied ones appear under each of their names."""
    return {name: value for name, value in module.state_dict().items() if not is_extra_state(name)}


def shapes_in(tensors: Mapping[str, Tensor]) -> Shapes:
    """Give each tensor's shape, by name."""
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def read_tensor(stored: StoredTensor) -> Tensor:
    """Copy a stored tensor into memory, a few megabytes at a time. 16-bit floats become fp32."""
    values = np.empty(stored.size, stored.read(0, 0).dtype)
    stored.read_into(values)
    return torch.from_numpy(values).view(stored.shape)


def placeholder(deferred: DeferredTensors, stored: StoredTensor) -> Tensor:
    """Make a tensor that reads a stored one only once its values are needed."""
    dtype = torch.from_numpy(np.empty(0, stored.read(0, 0).dtype)).dtype
    return deferred.placeholder(partial(read_tensor, stored), stored.shape, dtype)


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's global generators, and put them back afterwards."""
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    with preserving_globals(gpu):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed % 2**64)
        if gpu:
            torch.cuda.manual_seed(seed % 2**64)
        yield
