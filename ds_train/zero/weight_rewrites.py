"""Notice a model that writes to its own weights.

ZeRO keeps master weights apart from those that the model sees, and would silently undo such a write.
"""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from data_tools.errors import UserError

_DATA: Any = torch._C.TensorBase.__dict__["data"]


class WeightWatch:
    """Compares a model's parameters with how they were built, without reading their values."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (f"{prefix}.{key}".lstrip("."), module, key, parameter)
            for prefix, module in model.named_modules()
            for key, parameter in module.named_parameters(recurse=False)
        ]
        self.names: dict[Tensor, str] = {parameter: name for name, *_, parameter in self._places}
        self._frozen = [
            (name, parameter) for name, *_, parameter in self._places if not parameter.requires_grad
        ]

    def begin_step(self) -> None:
        """Remember each parameter's version counter, which every in-place write raises."""
        self._versions = [parameter._version for *_, parameter in self._places]

    def rewritten(self, written: Collection[Tensor]) -> dict[str, nn.Parameter]:
        """Return the parameters changed since `begin_step`, given those changed through `.data`."""
        return {
            name: parameter
            for (name, *_, parameter), version in zip(self._places, self._versions, strict=True)
            if parameter._version != version or parameter in written
        }

    def problem(self, written: Collection[Tensor], allows_writes: bool) -> str | None:
        """Say what the model has done to its parameters since `begin_step` that cannot be trained rightly.

        Args:
            written: The tensors that were changed through `.data`.
            allows_writes: Whether the weights that the model sees are the only copy.
        """
        for name, module, key, parameter in self._places:
            if module._parameters.get(key) is not parameter:
                return f"the model replaces its parameter {name} as it runs. Make it once, in __init__."
        rewritten = [] if allows_writes else list(self.rewritten(written))
        if rewritten:
            return (
                f"the model's forward pass rewrites {rewritten[0]}, as max_norm or clamping `.data` does, "
                "and ZeRO would undo that. Clamp or normalise a copy instead, or train with deepspeed=zero0 "
                "and precision=fp32 on one rank."
            )
        for name, parameter in self._frozen:
            if parameter.requires_grad:
                return (
                    f"{name} was frozen when the model was built, so the optimizer does not have it. "
                    "To unfreeze it, start a second run from this one with init.weights."
                )
        return None


@contextmanager
def writes_through_data(
    parameters: Mapping[Tensor, str], buffers: Collection[Tensor] = ()
) -> Iterator[set[Tensor]]:
    """Yield a set that, once the block has ended, has the given tensors that were changed through `.data`.

    Unlike any other write, that leaves a tensor's version counter alone. A change of a parameter's type is
    refused at once, as the backward pass would fail on it.
    """
    watched = {*parameters, *buffers}
    written: set[Tensor] = set()
    aliases: list[tuple[Tensor, Tensor]] = []

    def is_models_own(tensor: Tensor) -> bool:
        """Return whether `.data` is being used on a watched tensor, by code other than DeepSpeed's."""
        return tensor in watched and not sys._getframe(2).f_globals.get("__name__", "").startswith(
            "deepspeed"
        )

    def get_data(tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():  # A mode would call this property again.
            alias = _DATA.__get__(tensor)
        if is_models_own(tensor):
            aliases.append((tensor, alias))
        return alias

    def set_data(tensor: Tensor, value: Tensor) -> None:
        if is_models_own(tensor) and value.data_ptr() != tensor.data_ptr():
            if tensor in parameters and value.dtype != tensor.dtype:
                raise UserError(
                    f"the model converts its parameter {parameters[tensor]} to {value.dtype} as it runs, "
                    f"but the run keeps it in {tensor.dtype}. Convert a copy, or set `precision` to match."
                )
            written.add(tensor)
        with torch._C.DisableTorchFunction():
            _DATA.__set__(tensor, value)

    Tensor.data = property(get_data, set_data)  # type: ignore[assignment]
    try:
        yield written
    finally:
        del Tensor.data
    written.update(tensor for tensor, alias in aliases if alias._version)
