"""Create this rank's part of the optimizer's state, and fill it from a checkpoint of any layout.

In this module, `model` is DeepSpeed's engine.
"""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from data_tools.errors import UserError
from ds_train.checkpoint.zero.state import AVERAGE, ParameterState
from ds_train.distributed.ranks import Ranks
from ds_train.zero import internals
from ds_train.zero.muon import Matrix
from ds_train.zero.optimizer import Optimizer, Stretch

log = logging.getLogger(__name__)

# The entry of the saved state that says how many of a group's steps each parameter sat out.
MISSED_STEPS = "missed_steps"


def create_state(model: Any, optimizer: Optimizer, ranks: Ranks) -> None:
    """Give each tensor that the optimizer steps its state, and say which parameters lie where in it.

    This happens once the first weights are in place, and not at the first step, so that resuming can fill it.
    """
    tensors = internals.optimized_tensors(model, optimizer)
    for group, tensor in tensors:
        state = {name: torch.zeros_like(tensor) for name in optimizer.moments[group]}
        if optimizer.config.ema:
            state[AVERAGE] = tensor.detach().clone()
        optimizer.state[tensor] = {"step": torch.zeros((), device=tensor.device), **state}
        optimizer.stretches[tensor] = []
    for name, parameter in model.module.named_parameters():
        owned = internals.owned_fragment(model, optimizer, parameter)
        if owned and owned.size:
            optimizer.stretches[owned.flat].append(Stretch(owned.offset, owned.offset + owned.size, name))
    for stretches in optimizer.stretches.values():
        stretches.sort()
    if "muon" in optimizer.rules:
        _locate_matrices(model, optimizer, ranks)


def _locate_matrices(model: Any, optimizer: Optimizer, ranks: Ranks) -> None:
    """Tell the optimizer which of Muon's matrices each tensor has a piece of, on any rank."""
    parameters = dict(model.module.named_parameters())
    tensors = internals.optimized_tensors(model, optimizer)
    for tensor in (tensor for group, tensor in tensors if optimizer.rules[group] == "muon"):
        sizes = ranks.gather({name: stop - start for start, stop, name in optimizer.stretches[tensor]})
        optimizer.matrices[tensor] = [
            Matrix(name, internals.full_shape(parameters[name]), [of_rank.get(name, 0) for of_rank in sizes])
            for name in sorted(set().union(*sizes))
        ]
    matrices = [matrix for of_tensor in optimizer.matrices.values() for matrix in of_tensor]
    values = sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices)
    log.info("Muon trains %d matrices with %s values, and AdamW the rest", len(matrices), f"{values:,}")


def load_state(model: Any, optimizer: Optimizer, saved: Mapping[str, ParameterState]) -> None:
    """Fill this rank's part of the state from each parameter's saved state.

    A branch may change the optimizer. A parameter whose moments were not saved then starts afresh, as if it
    had sat out every step so far. An average that was not saved starts from the weights.
    """
    frozen = [name for names in optimizer.names for name in names if name not in saved]
    if frozen:
        raise UserError(f"the checkpoint did not train {frozen[0]}; start from it with init.weights instead")

    group_steps = [max(saved[name].step for name in names) for names in optimizer.names]
    for group, tensor in internals.optimized_tensors(model, optimizer):
        optimizer.state[tensor]["step"].fill_(group_steps[group])
    optimizer.trained = {group for group, steps in enumerate(group_steps) if steps}
    fresh = 0
    for group, names in enumerate(optimizer.names):
        for name in names:
            is_fresh = not saved[name].moments.keys() >= set(optimizer.moments[group])
            fresh += is_fresh
            missed_steps = group_steps[group] - (0 if is_fresh else _steps_taken(name, saved[name]))
            if missed_steps:
                optimizer.missed_steps[group][name] = missed_steps
    if fresh:
        log.info("%d parameters had another optimizer until now, so their moments start at zero", fresh)

    for name, parameter in model.module.named_parameters():
        owned = internals.owned_fragment(model, optimizer, parameter)
        if owned and owned.size:
            state = optimizer.state[owned.flat]
            for key in state.keys() & saved[name].moments.keys():
                values = saved[name].moments[key].read(owned.start, owned.start + owned.size)
                owned.of(state[key]).copy_(torch.tensor(values))


def _steps_taken(name: str, saved: ParameterState) -> int:
    return saved.step - saved.scalars.get(MISSED_STEPS, {}).get(name, 0)


def record_missed_steps(model: Any, optimizer: Optimizer) -> None:
    """Put the counts of missed steps into the optimizer's state, so that a checkpoint has them."""
    missed_steps = [dict(sorted(counts.items())) for counts in optimizer.missed_steps]
    for group, tensor in internals.optimized_tensors(model, optimizer):
        if missed_steps[group]:
            optimizer.state[tensor][MISSED_STEPS] = missed_steps[group]
