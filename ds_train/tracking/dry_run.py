"""Run a micro-batch forwards and backwards on the meta device, to learn its FLOPs and its memory.

Nothing is allocated or computed there, so this takes seconds for a model of any size.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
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


class Cost(NamedTuple):
    # Of matrix products, convolutions and attention.
    flops: int
    # The most that tensors take at once, besides parameters and their gradients.
    activation_bytes: int


def meta_model(engine: Engine[Any], recomputes: bool = False) -> nn.Module:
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
    """Raises if the engine reads a tensor's values, as `item` and boolean indexing do.

    `embeds_first` adds the pass that negatives from a whole step need.
    """
    with kernels_of(on_gpu), _Accountant() as accountant:
        if embeds_first:
            with torch.no_grad():
                engine.pairs(model, moved(batch, META))
        backpropagate(engine, model, moved(batch, META))
    return Cost(accountant.flops, accountant.peak)


def backpropagate(engine: Engine[Any], model: nn.Module, batch: Batch) -> None:
    outcome = with_contrasts(engine.losses(model, batch))
    torch.stack([total.float() for total in outcome.sums.values()]).sum().backward()


class _Accountant(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = self.peak = self._live = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if count := flop_registry.get(operation.overloadpacket):
            flops = count(*args, **(kwargs or {}), out_val=result)
            # One of fused attention's five backward products only repeats a forward one.
            self.flops += flops * 4 // 5 if "attention_backward" in operation.name() else flops
        given = _storages([*args, *(kwargs or {}).values()])
        for key, storage in _storages(result if isinstance(result, tuple | list) else [result]).items():
            if key not in given:  # Otherwise it is a view, or was changed in place.
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    found = (value.untyped_storage() for value in values if isinstance(value, Tensor) and value.is_meta)
    return {id(storage): storage for storage in found}


@contextmanager
def kernels_of(on_gpu: bool) -> Iterator[None]:
    """The meta device would take the plain attention and dropout, which keep far more than fused ones."""
    plain_attention, plain_dropout = functional.scaled_dot_product_attention, functional.dropout

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *others: Any,
        **options: Any,
    ) -> Tensor:
        needs_gpu = dropout_p or (attn_mask is not None and attn_mask.requires_grad)
        if not query.is_meta or query.ndim != 4 or (needs_gpu and not on_gpu) or options.get("enable_gqa"):
            return plain_attention(query, key, value, attn_mask, dropout_p, *others, **options)
        bias = attn_mask if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:3], -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]

    def dropout(values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if values.is_meta and on_gpu and training and p:
            return torch.native_dropout(values, p, True)[0]
        return plain_dropout(values, p, training, inplace)

    with patch.multiple(functional, scaled_dot_product_attention=attention, dropout=dropout):
        yield
