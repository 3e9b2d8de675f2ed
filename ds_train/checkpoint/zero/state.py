"""An optimizer's state by parameter name, whatever layout it was saved in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ds_train.tensors.stored import StoredTensor

# The moment in which a run keeps the exponential moving average of a parameter.
AVERAGE = "ema"


@dataclass(frozen=True)
class ParameterState:
    """What the optimizer keeps for one parameter."""

    # Tensors shaped like the parameter, such as Adam's exp_avg and exp_avg_sq.
    moments: dict[str, StoredTensor]
    # Everything else as it was saved, such as the step count.
    scalars: dict[str, Any]
    step: int


@dataclass(frozen=True)
class Group:
    """One of the optimizer's parameter groups."""

    # The learning rate, betas and so on.
    options: dict[str, Any]
    # In the order in which the program gave them to its optimizer.
    parameters: dict[str, ParameterState]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of an entry of `param_groups`, without its parameters."""
    return {key: value for key, value in group.items() if key != "params"}


def split_state(
    saved: Sequence[dict[str, Any]],
    options: dict[str, Any],
    join: Callable[[list[StoredTensor]], StoredTensor],
    *,
    is_scalar: bool = False,
) -> ParameterState:
    """Sort the optimizer's state of one tensor into moments and scalars.

    Args:
        saved: What each rank's optimizer keeps for that tensor.
        options: The settings of its group, where some optimizers keep the step count.
        join: Merges the ranks' parts of a moment.
        is_scalar: Whether the parameter has no dimensions, so that its moments have none either.
    """
    moments = {
        key: join([state[key] for state in saved])
        for key, value in saved[0].items()
        if isinstance(value, StoredTensor) and (value.shape or is_scalar) and key != "step"
    }
    scalars = {key: value for key, value in saved[0].items() if key not in moments}
    return ParameterState(moments, scalars, _step(scalars, options))


def steps_taken(optimizer: Any) -> list[int]:
    """Return the step count of each group in a torch optimizer's state dict."""
    groups = optimizer.get("param_groups", ()) if isinstance(optimizer, dict) else ()
    return [_step(optimizer["state"].get(next(iter(group["params"]), None), {}), group) for group in groups]


def _step(state: dict[str, Any], options: dict[str, Any]) -> int:
    step = state.get("step", options.get("step", 0))
    return int(step.whole().item() if isinstance(step, StoredTensor) else step)
