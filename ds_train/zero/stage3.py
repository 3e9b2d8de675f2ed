"""Close two gaps through which ZeRO-3 would compute with parameters that it has not gathered."""

import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from data_tools.errors import UserError
from ds_train.zero import internals


def support_custom_outputs(model: nn.Module) -> None:
    """Let modules return dataclasses and other objects.

    ZeRO-3 gathers a module's weights for the backward pass when a gradient reaches its outputs, but looks for
    those only in tuples, lists and dicts. Call this after DeepSpeed has added its hooks.
    """
    for module in model.modules():
        if internals.is_hooked(module) and not type(module).forward.__module__.startswith("torch."):
            module.register_forward_hook(_wrap_output, prepend=True)
            module.register_forward_hook(_unwrap_output)


class _Wrapped(list[Any]):
    """Holds an output that DeepSpeed's hooks would fail on, such as a number or an object with slots."""


def _wrap_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    """Before DeepSpeed's hooks run, put an output of a type that they do not know into a list."""
    return output if isinstance(output, Tensor | tuple | list | dict | None) else _Wrapped([output])


def _unwrap_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    """After DeepSpeed's hooks, undo `_wrap_output`, and hook the tensors that they did not find."""
    if isinstance(output, Tensor):
        return output
    output = output[0] if isinstance(output, _Wrapped) else output
    return replace_hidden(output, internals.before_backward(module), set(), is_hidden=False)


def replace_hidden(value: Any, replace: Callable[[Tensor], Tensor], seen: set[int], is_hidden: bool) -> Any:
    """Replace the computed tensors that lie inside objects other than tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return replace(value) if is_hidden and value.grad_fn else value
    if isinstance(value, tuple):
        items = [replace_hidden(item, replace, seen, is_hidden) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if id(value) in seen or isinstance(value, nn.Module | ModuleType | type):
        return value
    seen.add(id(value))
    if isinstance(value, list | dict):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            new = replace_hidden(item, replace, seen, is_hidden)
            if new is not item:
                value[key] = new
        return value
    for name in _attribute_names(value):
        item = getattr(value, name, None)
        new = replace_hidden(item, replace, seen, is_hidden=True)
        if new is not item:
            object.__setattr__(value, name, new)  # A dataclass may be frozen.
    return value


def _attribute_names(value: Any) -> list[str]:
    if is_dataclass(value):
        return [field.name for field in fields(value)]
    return [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]


class RefuseEmptyParameters(TorchFunctionMode):
    """Raises UserError when code computes with a parameter that ZeRO-3 has left empty."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {parameter: name for name, parameter in model.named_parameters()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        empty = [argument for argument in tree_leaves((args, kwargs)) if internals.is_partitioned(argument)]
        if not empty:
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError):
            raise self._error(empty[0]) from None
        name = func.__name__
        takes_only_type = name.startswith("new") or (name in ("to", "type_as") and args[0] is not empty[0])
        if isinstance(result, Tensor) and not takes_only_type and not _is_called_by_deepspeed():
            raise self._error(empty[0])
        return result

    def _error(self, parameter: nn.Parameter) -> UserError:
        return UserError(
            f"{self._names[parameter]} is used where ZeRO-3 has left it empty: outside the model's call, or "
            "through parameters() or a plain list. Read it as an attribute of its module, inside the model's "
            "forward, or set deepspeed=zero2."
        )


def _is_called_by_deepspeed() -> bool:
    """Return whether the nearest caller, apart from torch and our own hooks, is DeepSpeed."""
    frame: FrameType | None = sys._getframe()
    while frame:
        caller = frame.f_globals.get("__name__", "")
        if not caller.startswith(
            ("torch.", "ds_train.modeling.precision", "ds_train.zero.weight_rewrites", __name__)
        ):
            return caller.startswith("deepspeed")
        frame = frame.f_back
    return False
