"""Let the model run with the moving average of its weights, for an evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ds_train.checkpoint.zero.state import AVERAGE
from ds_train.distributed.ranks import Ranks
from ds_train.zero import internals


@contextmanager
def averaged_weights(model: Any, optimizer: torch.optim.Optimizer, ranks: Ranks) -> Iterator[None]:
    """Give the model its averaged weights for this block. All ranks enter it together.

    The trained weights wait in host memory. So putting them back needs no other rank, and works after an
    error on one.

    Args:
        model: DeepSpeed's engine.
    """
    trained = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
    ranks.expect_all()
    _drop_gathered_weights(model)
    originals = [internals.working_copy(parameter).to("cpu", copy=True) for parameter in trained]
    try:
        for parameter in trained:
            _put_average_in(parameter, model, optimizer, ranks)
        yield
    finally:
        for parameter, original in zip(trained, originals, strict=True):
            internals.working_copy(parameter).copy_(original)
        _drop_gathered_weights(model)


def _put_average_in(
    parameter: nn.Parameter, model: Any, optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    """Overwrite the weights that the forward pass uses with their average."""
    stage = model.zero_optimization_stage()
    working = internals.working_copy(parameter).view(-1).zero_()
    owned = internals.owned_fragment(model, optimizer, parameter)
    if owned:
        start = 0 if stage == 3 else owned.start
        working[start : start + owned.size] = owned.of(optimizer.state[owned.flat][AVERAGE])
    if stage in (1, 2):
        ranks.sum(working)  # Each value comes from its owner, and the others add zero.


def _drop_gathered_weights(model: Any) -> None:
    """Make ZeRO-3 gather every parameter anew. It keeps small ones whole between passes."""
    if model.zero_optimization_stage() == 3:
        model.empty_partition_cache()
