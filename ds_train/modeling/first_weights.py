"""Decide each parameter's first value: from a file, or else from the model's own code and the seed."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ds_train.checkpoint.adapters import plain_name
from ds_train.frozen import usual_values
from ds_train.modeling.building import (
    BuiltModel,
    PartFile,
    add_adapters,
    build,
    build_plain,
    read_tensor,
    shapes_in,
    tensors_of,
)
from ds_train.modeling.extra_state import load_extra_state
from ds_train.modeling.weight_sources import refuse_lacking, supplied_tensors
from ds_train.task import Engine
from ds_train.tensors.stored import StoredTensor, check_fit, matches
from ds_train.util.byte_progress import advance, byte_progress
from ds_train.util.seeds import derive_seed

_NAMED_IN_SUMMARY = 4


class FirstModel:
    """A model as a job starts, before its parameters take any memory.

    Args:
        built: The model, with whatever files were loaded into it while it was built.
        stored: Tensors that replace its own, by name. A table may have fewer rows than the model's.
        unloaded: The same model built without files, for the tensors that `init.replace` names.

    Attributes:
        module: On the CPU. Its buffers and plain tensors hold their first values, but not its parameters.
        summary: Says in one line how many tensors came from where.
    """

    def __init__(
        self,
        engine: Engine[Any],
        built: BuiltModel,
        stored: Mapping[str, StoredTensor],
        unloaded: BuiltModel | None = None,
    ) -> None:
        self.module = built.module
        self.summary = ""
        self._engine = engine
        self._stored = stored
        self._built = built
        # The adapters that `start_adapters` added, by name.
        self._adapters: dict[str, Tensor] = {}
        # Detached, so that they outlive whatever becomes of the module's parameters.
        self._own = {name: (built, tensor) for name, tensor in _named_tensors(built.module).items()}
        if unloaded:
            for name, tensor in _named_tensors(unloaded.module).items():
                if matches(name, engine.recipe.init.replace):
                    self._own[name] = (unloaded, tensor)
        for name, buffer in self.module.named_buffers():
            if name in stored:
                buffer.detach().copy_(read_tensor(stored[name]))
            elif self._own[name][0] is unloaded:
                buffer.detach().copy_(self._own[name][1])
        load_extra_state(self.module, stored)

    def start_adapters(self, *, defer: bool) -> None:
        """Add the recipe's adapters, if any. Files and the task's hooks keep to the model's plain names."""
        plain = set(self.module.parameters())
        add_adapters(self._engine, self._built, defer=defer)
        named = self.module.named_parameters()
        self._adapters = {name: parameter.detach() for name, parameter in named if parameter not in plain}

    def new_parameters(self) -> list[str]:
        """Name the parameters that no file supplies, in a model that has no adapters yet."""
        names = [name for name, _ in self.module.named_parameters()]
        return [name for name in names if name not in self._stored and not self.file_of(name)]

    def showing_progress(self) -> AbstractContextManager[None]:
        """Return a context manager that shows how much of the model `value` has supplied."""
        values = sum(parameter.numel() for parameter in self.module.parameters())
        return byte_progress("loading the weights", values * torch.float32.itemsize)

    def value(self, name: str) -> Tensor:
        """Compute the whole first value of a parameter, in fp32."""
        value = self._value(name)
        advance(value.nbytes)
        return value

    def _value(self, name: str) -> Tensor:
        if name in self._adapters:
            return self._built.deferred.value(self._adapters[name]).float()
        if self._adapters:
            name = plain_name(name)
        stored = self._stored.get(name)
        if stored is not None and stored.shape == self._own[name][1].shape:
            return read_tensor(stored)
        value = self._own_value(name)
        if stored is not None:
            value[: stored.shape[0]] = read_tensor(stored)
        return value

    @torch.no_grad()
    def whole(self) -> nn.Module:
        """Give every parameter its value, and return the module."""
        with self.showing_progress():
            for name, parameter in self.module.named_parameters():
                parameter.copy_(self.value(name))
        return self.module

    def file_of(self, name: str) -> Path | None:
        """Name the file that was loaded into a tensor while the model was built."""
        built, tensor = self._own[name]
        source = built.source_of(tensor)
        return source.path if source and not source.lacking else None

    def _own_value(self, name: str) -> Tensor:
        """Compute the value that the model's own code, and then `Engine.initialize`, give a parameter."""
        built, tensor = self._own[name]
        value = built.deferred.value(tensor)
        if not value.is_floating_point():
            return value
        value = value.float().contiguous()
        if self.file_of(name):
            return value
        generator = torch.Generator().manual_seed(derive_seed(self._engine.recipe.run.seed, "weights", name))
        self._engine.initialize(name, value, generator)
        if value.sum().isnan():  # The model left it as `torch.empty` made it.
            usual = torch.empty_like(value)
            usual_values(name, usual, generator)
            value = torch.where(value.isnan(), usual, value)
        return value


def first_model(engine: Engine[Any], *, defer: bool = True) -> FirstModel:
    """Build the model that a new run starts from.

    Args:
        defer: False builds it as plain PyTorch would, with all its memory.
    """
    first = plain_first_model(engine, defer=defer)
    first.start_adapters(defer=defer)
    return first


def plain_first_model(engine: Engine[Any], *, defer: bool = True) -> FirstModel:
    """Build the model that a new run starts from, as it is before any adapters are added."""
    init = engine.recipe.init
    files = [] if init.weights else engine.pretrained()
    built = build_plain(engine, [file for file in files if isinstance(file, PartFile)], defer=defer)
    by_file = supplied_tensors(engine, built.module, [file for file in files if file not in built.loaded])
    origins = {name: path for path, tensors in by_file.items() for name in tensors}
    _check_loaded_parts(built, [*init.replace, *origins])

    stored = {name: by_file[path][name] for name, path in origins.items()}
    unloaded = build_plain(engine, defer=defer) if built.loaded and init.replace else None
    first = FirstModel(engine, built, stored, unloaded)
    first.summary = _summary(first, origins)
    return first


def restored_model(engine: Engine[Any], stored: Mapping[str, StoredTensor], origin: Path) -> FirstModel:
    """Build the model of a checkpoint or export, or raise UserError if its tensors do not fit.

    Args:
        origin: Where the tensors are from, for the message.
    """
    built = build(engine)
    check_fit(origin, stored, shapes_in(tensors_of(built.module)))
    return FirstModel(engine, built, stored)


def whole_model(engine: Engine[Any], stored: Mapping[str, StoredTensor]) -> nn.Module:
    """Build an ordinary model with these tensors, and first values for any others."""
    return FirstModel(engine, build(engine), stored).whole()


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: tensor.detach() for name, tensor in named}


def _check_loaded_parts(built: BuiltModel, excused: list[str]) -> None:
    """Refuse tensors that a file lacked, unless the task's code has set them or `excused` names them."""
    lacking: dict[Path, dict[str, str]] = defaultdict(dict)
    for name, tensor in _named_tensors(built.module).items():
        source = built.source_of(tensor)
        if source and source.lacking:
            lacking[source.path][name] = source.lacking
    for path, reasons in lacking.items():
        refuse_lacking(path, reasons, excused)


def _summary(first: FirstModel, origins: Mapping[str, Path]) -> str:
    """Say in one line how many tensors came from each file, and name some that came from none."""
    saved = tensors_of(first.module)
    files = {
        name: origins.get(name) or first.file_of(name)
        for name in _named_tensors(first.module)
        if name in saved
    }
    counts = Counter(path for path in files.values() if path)
    parts = [f"{count:,} tensors from {path}" for path, count in counts.items()]
    fresh = [name for name, path in files.items() if not path]
    if not parts:
        return f"all {len(fresh):,} tensors from the task's own code"
    if fresh:
        more = ", …" if len(fresh) > _NAMED_IN_SUMMARY else ""
        parts.append(
            f"{len(fresh):,} from the task's own code ({', '.join(fresh[:_NAMED_IN_SUMMARY])}{more})"
        )
    return ", ".join(parts)
