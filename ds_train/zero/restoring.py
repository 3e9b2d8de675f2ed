"""Fill a parameter from a checkpoint, so that over all ranks each of its values is read once."""

from typing import Any

import torch
from torch import nn

from ds_train.distributed.ranks import Ranks
from ds_train.modeling.building import read_tensor
from ds_train.tensors.stored import StoredTensor
from ds_train.util.byte_progress import advance
from ds_train.zero import internals


def restore_parameter(
    model: Any, optimizer: torch.optim.Optimizer, parameter: nn.Parameter, stored: StoredTensor, ranks: Ranks
) -> None:
    """Set a parameter's working copy and this rank's master weights. All ranks call it, in the same order.

    Args:
        model: DeepSpeed's engine.
        stored: The parameter's whole value.
    """
    stage = model.zero_optimization_stage()
    owned = internals.owned_fragment(model, optimizer, parameter)
    is_split = stage > 0 and parameter.requires_grad and ranks.world > 1
    if stage == 3:
        start, size = internals.own_partition(parameter)
    elif is_split:
        start, size = (owned.start, owned.size) if owned else (0, 0)
    else:
        start, size = 0, stored.size
    values = read_tensor(stored.part(start, size)).float() if size else torch.empty(0)
    if owned:
        owned.of(owned.flat).copy_(values[owned.start - start :][: owned.size])

    if stage == 3:
        working = internals.working_copy(parameter)
        working[:size].copy_(values)
        working[size:].zero_()
    elif is_split:
        whole = torch.zeros(stored.size, device=ranks.device)
        whole[start : start + size].copy_(values)
        ranks.sum(whole.view(torch.int32))  # As integers, so that every bit survives.
        internals.set_working_copy(parameter, whole.view(stored.shape))
    else:
        internals.set_working_copy(parameter, values.view(stored.shape))
    advance(stored.size * torch.float32.itemsize)
