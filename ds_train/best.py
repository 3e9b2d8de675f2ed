"""Remember at which step each chosen metric was best."""

import logging
import math
from collections.abc import Mapping

from ds_train.run import Run
from ds_train.state import RunState

log = logging.getLogger(__name__)


def note_best(run: Run, state: RunState, results: Mapping[str, Mapping[str, float]]) -> bool:
    """Whether this step's evaluation beats the earlier ones in any of them."""
    policy = run.recipe.checkpoint
    goals = dict.fromkeys(policy.keep_lowest, "lowest") | dict.fromkeys(policy.keep_highest, "highest")
    is_best = False
    for name, goal in goals.items():
        dataset, metric = _split(name, list(results))
        if metric not in results[dataset]:
            known = ", ".join(f"{one}/{other}" for one in results for other in results[one])
            log.warning("checkpoint.keep_%s names %s, but evaluation gives only %s", goal, name, known)
            continue
        value, best = results[dataset][metric], state.best.get(f"{dataset}/{metric}", {})
        # Both may change when a run resumes, and the earlier best then says nothing.
        terms = {"goal": goal, "data": run.val[dataset].manifest.fingerprint}
        is_first = not terms.items() <= best.items()
        if math.isfinite(value) and (
            is_first or (value < best["value"] if goal == "lowest" else value > best["value"])
        ):
            state.best[f"{dataset}/{metric}"] = {"step": state.step, "value": float(value), **terms}
            is_best = True
    return is_best


def _split(name: str, datasets: list[str]) -> tuple[str, str]:
    """A metric is named as in metrics.jsonl, or without `eval/`, or alone for the first dataset's."""
    for spelling in (name.removeprefix("eval/"), name):
        for dataset in datasets:
            if spelling.startswith(f"{dataset}/"):
                return dataset, spelling.removeprefix(f"{dataset}/")
    return datasets[0], name
