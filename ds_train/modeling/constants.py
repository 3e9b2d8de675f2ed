"""A model's tensors that are not parameters: its buffers, and those that it keeps as plain attributes."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def plain_tensors(module: nn.Module) -> dict[str, Any]:
    """Return the module's own attributes that are tensors, or lists, tuples and dicts with tensors in them.

    Parameters and what was computed from them, such as the `weight` of `weight_norm`, are left out.
    """
    found = {}
    for name, value in vars(module).items():
        if name in _MODULE_INTERNALS:
            continue
        tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
        if tensors and not any(
            isinstance(tensor, nn.Parameter) or tensor.grad_fn or tensor.is_meta for tensor in tensors
        ):
            found[name] = value
    return found


def move_constants(model: nn.Module, device: torch.device) -> None:
    """Move every buffer and plain tensor to the device. One that several modules share stays shared."""
    moved = cache(lambda tensor: tensor.to(device))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = moved(buffer)
        for name, value in plain_tensors(module).items():
            if any(isinstance(leaf, Tensor) and leaf.device != device for leaf in tree_leaves(value)):
                vars(module)[name] = tree_map_only(Tensor, moved, value)


def share_constants(model: nn.Module, twin: nn.Module) -> None:
    """Make a second build of a model use the first one's buffers and plain tensors."""
    for module, twin_module in zip(model.modules(), twin.modules(), strict=True):
        twin_module._buffers.update(module._buffers)
        vars(twin_module).update(plain_tensors(module))
