"""An optimizer's state by parameter name, whatever layout it was saved in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ds_train.tensors.stored import StoredTensor


@dataclass(frozen=True)
class ParameterState:
    # Tensors shaped like the parameter, such as Adam's exp_avg and exp_avg_sq.
    moments: dict[str, StoredTensor]
    # Everything else as it was saved, such as the step count.
    scalars: dict[str, Any]
    step: int


@dataclass(frozen=True)
class Group:
    # The learning rate, betas and so on.
    options: dict[str, Any]
    # In the order in which the program gave them to its optimizer.
    parameters: dict[str, ParameterState]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def split_state(
    saved: Sequence[dict[str, Any]],
    options: dict[str, Any],
    join: Callable[[list[StoredTensor]], StoredTensor],
    is_scalar: bool = False,
) -> ParameterState:
    """`saved` is what the optimizer of each rank keeps for one tensor. `join` merges the ranks' moments."""
    moments = {
        key: join([state[key] for state in saved])
        for key, value in saved[0].items()
        if isinstance(value, StoredTensor) and (value.shape or is_scalar) and key != "step"
    }
    scalars = {key: value for key, value in saved[0].items() if key not in moments}
    return ParameterState(moments, scalars, _step(scalars, options))


def steps_taken(optimizer: Any) -> list[int]:
    """For each group of a torch optimizer's state dict."""
    groups = optimizer.get("param_groups", ()) if isinstance(optimizer, dict) else ()
    return [_step(optimizer["state"].get(next(iter(group["params"]), None), {}), group) for group in groups]


def _step(state: dict[str, Any], options: dict[str, Any]) -> int:
    step = state.get("step", options.get("step", 0))
    return int(step.whole().item() if isinstance(step, StoredTensor) else step)
