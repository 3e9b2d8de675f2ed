"""Run a micro-batch forwards and backwards on the meta device, to learn its FLOPs and its memory.

Nothing is allocated or computed there, so this takes seconds for a model of any size.
"""

import weakref
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ds_train.data.loader import moved
from ds_train.modeling.blocks import find_blocks, recompute_blocks
from ds_train.modeling.building import empty_model
from ds_train.modeling.modes import start_training
from ds_train.modeling.precision import DTYPES, place_model
from ds_train.task import Batch, Engine
from ds_train.toolkit.contrastive import with_contrasts

META = torch.device("meta")
_ATTENTION = functional.scaled_dot_product_attention
_DROPOUT = functional.dropout
# A backward pass calls it when it recomputes a block.
_CALLERS_OF_ATTENTION = (functional.multi_head_attention_forward, Tensor.backward, torch.autograd.backward)


class Cost(NamedTuple):
    """What one micro-batch costs, forwards and backwards."""

    # Of matrix products, convolutions and attention.
    flops: int
    # The most that tensors take at once, besides parameters and their gradients.
    activation_bytes: int


def meta_model(engine: Engine[Any], recomputes: bool = False) -> nn.Module:
    """Build the task's model on the meta device, ready to train, with activation checkpointing if
    `recomputes`.
    """
    model = place_model(empty_model(engine), META, DTYPES[engine.recipe.precision])
    if recomputes:
        recompute_blocks(list(engine.blocks(model)) or find_blocks(model))
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
    for network in engine.frozen():
        network.on(META)
    return start_training(model)


def dry_run(
    engine: Engine[Any], model: nn.Module, batch: Batch, on_gpu: bool = True, embeds_first: bool = False
) -> Cost:
    """Count the FLOPs and the activation memory of one micro-batch.

    Args:
        model: From `meta_model`.
        on_gpu: Whether to assume a GPU's kernels or a CPU's.
        embeds_first: Whether to add the first pass that negatives from a whole step need.

    Raises:
        RuntimeError: If the engine reads a tensor's values, as `item` and boolean indexing do.
    """
    with FusedKernels(on_gpu), _CostCounter() as counter:
        if embeds_first:
            with torch.no_grad():
                engine.pairs(model, moved(batch, META))
        backpropagate(engine, model, moved(batch, META))
    return Cost(counter.flops, counter.peak)


def backpropagate(engine: Engine[Any], model: nn.Module, batch: Batch) -> None:
    """Compute a batch's loss terms, and backpropagate their plain sum."""
    outcome = with_contrasts(engine.losses(model, batch))
    torch.stack([total.float() for total in outcome.sums.values()]).sum().backward()


class _CostCounter(TorchDispatchMode):
    """Adds up the FLOPs of each operation, and tracks the peak size of the tensors that are alive."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.peak = self._live = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if operation.overloadpacket in flop_registry:
            flops = flop_registry[operation.overloadpacket](*args, **(kwargs or {}), out_val=result)
            # One of fused attention's five backward products only repeats a forward one.
            self.flops += flops * 4 // 5 if "attention_backward" in operation.name() else flops
        inputs = _storages([*args, *(kwargs or {}).values()])
        for key, storage in _storages(result if isinstance(result, tuple | list) else [result]).items():
            if key not in inputs:  # Otherwise it is a view, or was changed in place.
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    """Return the storages of the meta tensors among these values, by `id`."""
    found = (value.untyped_storage() for value in values if isinstance(value, Tensor) and value.is_meta)
    return {id(storage): storage for storage in found}


class FusedKernels(TorchFunctionMode):
    """Runs attention and dropout on the meta device with the fused kernels that a real device would use.

    The meta device would take the plain ones, which keep far more activations.
    """

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu = on_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CALLERS_OF_ATTENTION:
            # torch turns a mode off inside the function that it intercepts.
            with patch.multiple(
                functional, scaled_dot_product_attention=self._attention, dropout=self._dropout
            ):
                return func(*args, **(kwargs or {}))
        fused: dict[Any, Any] = {_ATTENTION: self._attention, _DROPOUT: self._dropout}
        return fused.get(func, func)(*args, **(kwargs or {}))

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *others: Any,
        **options: Any,
    ) -> Tensor:
        needs_gpu = dropout_p or (attn_mask is not None and attn_mask.requires_grad)
        has_fused_kernel = query.ndim == 4 and (self._on_gpu or not needs_gpu)
        if not (query.is_meta and has_fused_kernel):
            return _ATTENTION(query, key, value, attn_mask, dropout_p, *others, **options)
        if options.get("enable_gqa"):  # This kernel lacks shared heads, so they count a little too much.
            key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
            value = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        bias = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:3], -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]

    def _dropout(
        self, values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if values.is_meta and self._on_gpu and training and p:
            return torch.native_dropout(values, p, train=True)[0]
        return _DROPOUT(values, p, training, inplace)
