"""Reconcile layers that care how their weights lie in memory with ZeRO, which lays them out end to end."""

import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def keep_channels_last(model: nn.Module) -> None:
    """Make each convolution whose weight is now in channels_last take its input in that format.

    Either one selects the same kernel, and gives an output in channels_last.
    """
    for module in model.modules():
        if not isinstance(module, _ConvNd):
            continue
        weight = module._parameters.get("weight")  # A parametrised layer has none.
        if weight is not None and weight.ndim in _FORMATS and not weight.is_contiguous():
            module.register_forward_pre_hook(_to_channels_last)


def _to_channels_last(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert a convolution's input to channels_last, if it has a batch dimension."""
    if not inputs or inputs[0].ndim != len(module.kernel_size) + 2:
        return inputs
    return (inputs[0].contiguous(memory_format=_FORMATS[inputs[0].ndim]), *inputs[1:])


def keep_recurrent_weights_in_place(model: nn.Module) -> None:
    """Turn `flatten_parameters` off. On a GPU it would move a layer's weights out of ZeRO's memory."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
