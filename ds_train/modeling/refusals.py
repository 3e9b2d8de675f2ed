"""Refuse a model that cannot be trained as plain PyTorch would train it, before any step."""

import torch
from torch import nn

from data_tools.errors import UserError

_TRAINABLE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_model(model: nn.Module) -> None:
    """Raise UserError for lazy, sparse, complex, integer or fp64 parameters. It reads no values."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise UserError(
                f"{name} is lazy: it has no shape until the model's first call. "
                "Give its module its sizes in build_model, as with nn.Linear in place of nn.LazyLinear."
            )
    for name, parameter in model.named_parameters():
        if parameter.layout != torch.strided:
            raise UserError(f"{name} is a sparse parameter, which ZeRO cannot split. Use its to_dense().")
        if parameter.dtype not in _TRAINABLE_TYPES:
            raise UserError(
                f"{name} is a parameter of type {parameter.dtype}, but master weights are fp32. "
                + _remedy_for_type(parameter.dtype)
            )
    for name, module in model.named_modules():
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.sparse
            and module.weight.requires_grad
        ):
            raise sparse_gradient_error(name)


def sparse_gradient_error(name: str) -> UserError:
    """Make the error for a module or parameter whose gradient is sparse."""
    return UserError(f"{name} has sparse gradients, which AdamW cannot use. Build it with sparse=False.")


def _remedy_for_type(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "Store torch.view_as_real of it, and call torch.view_as_complex in forward."
    if dtype == torch.float64:
        return "Make it with dtype=torch.float32."
    return "Make it a buffer with register_buffer, or load the model without quantisation."
