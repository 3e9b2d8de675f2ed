"""End a run whose validation metric has stopped improving."""

import math
from collections.abc import Mapping
from typing import Any

from ds_train.config.evaluation import EarlyStopping
from ds_train.run.state import RunState


def count_evaluation(
    rule: EarlyStopping, state: RunState, value: float, conditions: Mapping[str, Any]
) -> None:
    """Count an evaluation in `state.plateau`, and set `state.stopped_early` if patience has run out.

    Args:
        value: The metric. One that is not finite is no improvement.
        conditions: What it was measured under. If they have changed, the count starts afresh.
    """
    plateau = state.plateau
    if plateau.get("metric") != rule.metric or plateau["conditions"] != conditions:
        plateau = {"metric": rule.metric, "conditions": dict(conditions), "value": None, "evaluations": 0}
    if _improves(rule, value, plateau["value"]):
        state.plateau = {**plateau, "value": float(value), "evaluations": 0}
    else:
        state.plateau = {**plateau, "evaluations": plateau["evaluations"] + 1}
    decide(rule, state)


def decide(rule: EarlyStopping, state: RunState) -> None:
    """Set `state.stopped_early` under this job's rule, which may be more patient than the last job's."""
    waited = state.plateau["evaluations"] if state.plateau and state.plateau["metric"] == rule.metric else 0
    reason = f"{rule.metric} has not improved in {waited} evaluation{'s' if waited > 1 else ''}"
    state.stopped_early = reason if waited >= rule.patience else None


def _improves(rule: EarlyStopping, value: float, to_beat: float | None) -> bool:
    if not math.isfinite(value):
        return False
    if to_beat is None:
        return True
    gain = to_beat - value if rule.lowest else value - to_beat
    return gain > rule.min_delta
