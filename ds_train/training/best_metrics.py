"""Remember at which step each chosen metric was best, so that its checkpoint is kept."""

import logging
import math
import operator
from collections.abc import Collection, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from data_tools.errors import UserError
from data_tools.secrets import hide_all
from data_tools.util.files import read_settings
from ds_train.config import Recipe
from ds_train.recipe.loading import recipe_values
from ds_train.run.folder import Run
from ds_train.run.state import RunState
from ds_train.training import early_stopping

log = logging.getLogger(__name__)

_EARLY_STOPPING = "eval.early_stopping"


class Goal(NamedTuple):
    """One entry of `checkpoint.keep_lowest` or `checkpoint.keep_highest`, or early stopping's metric.

    Attributes:
        key: The recipe's key that has it.
        spelling: The entry as the recipe has it.
        direction: "lowest" or "highest".
    """

    key: str
    spelling: str
    direction: str
    dataset: str
    metric: str

    @property
    def name(self) -> str:
        """The metric's key in `RunState.best`."""
        return f"{self.dataset}/{self.metric}"


def goals_of(run: Run) -> list[Goal]:
    """List the metrics whose best checkpoints are kept. Refuses one that should both rise and fall."""
    policy = run.recipe.checkpoint
    rule = run.recipe.eval.early_stopping
    entries = [("checkpoint.keep_lowest", name, "lowest") for name in policy.keep_lowest]
    entries += [("checkpoint.keep_highest", name, "highest") for name in policy.keep_highest]
    if rule.metric:
        direction = "lowest" if rule.lowest else "highest"
        entries.append((f"{_EARLY_STOPPING}.{direction}", rule.metric, direction))
    goals = [Goal(key, name, direction, *_split(name, list(run.val))) for key, name, direction in entries]
    for first, second in combinations(goals, 2):
        if first.name == second.name and first.direction != second.direction:
            raise UserError(f"{first.name} is in both {first.key} and {second.key}")
    return goals


def check_names(goals: list[Goal], state: RunState, names: Mapping[str, Collection[str]]) -> None:
    """Refuse a metric that evaluation does not give, and never has.

    Args:
        names: What the evaluation of each dataset can report.
    """
    for goal in goals:
        if goal.metric not in names[goal.dataset] and goal.name not in state.best:
            known = ", ".join(f"{dataset}/{metric}" for dataset in names for metric in names[dataset])
            raise UserError(f"{goal.key} names {goal.spelling}, but evaluation gives only {known}")


def update_best(
    run: Run, state: RunState, results: Mapping[str, Mapping[str, float]], *, gathered: bool
) -> None:
    """Record this step in `state.best` for each metric in which it beats the earlier evaluations.

    The evaluation also counts towards early stopping.

    Args:
        results: The metrics of each validation set.
        gathered: Whether the task's own `evaluate` gave the results, and not its losses alone.
    """
    for goal in goals_of(run):
        value = results[goal.dataset].get(goal.metric, math.nan)
        # Any of these may change when a run resumes, and the earlier best then says nothing.
        conditions = {
            "goal": goal.direction,
            "data": run.val[goal.dataset].manifest.fingerprint,
            "samples": results[goal.dataset].get("samples"),
            "gathered": gathered,
            **_settings(recipe_values(run.recipe), run.recipe),
        }
        if goal.key.startswith(_EARLY_STOPPING):
            early_stopping.count_evaluation(run.recipe.eval.early_stopping, state, value, conditions)
        if not math.isfinite(value):
            continue
        best = state.best.get(goal.name, {})
        changed = [key for key, now in conditions.items() if best.get(key, now) != now]
        if changed:
            state.kept_steps.append(best["step"])
            log.info(
                "the best %s starts afresh, as its %s changed; step %d, the best until now, is kept",
                goal.name,
                " and ".join(changed),
                best["step"],
            )
        beats = operator.lt if goal.direction == "lowest" else operator.gt
        if not best or changed or beats(value, best["value"]):
            state.best[goal.name] = {"step": state.step, "value": float(value), **conditions}


def recall_settings(state: RunState, saved_recipe: Path, recipe: Recipe) -> None:
    """Give the first release's best metrics, which have no settings, those of their checkpoint's recipe."""
    for name, best in state.best.items():
        if "gathered" not in best:
            values = hide_all(read_settings(saved_recipe))
            state.best[name] = {**best, "gathered": values["eval"]["gather"], **_settings(values, recipe)}


def _settings(values: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Pick out the keys that a resume may change and a metric may depend on: the batch and the task's."""
    settings = {"eval.micro_batch": values["eval"]["micro_batch"] or values["train"]["micro_batch"]}
    for key in recipe.free_keys:
        if key not in Recipe.free_keys:
            value: Any = values
            for name in key.split("."):
                value = (value or {}).get(name)
            settings[key] = value
    return settings


def _split(name: str, datasets: list[str]) -> tuple[str, str]:
    """Split `eval/DATASET/METRIC` or `DATASET/METRIC` in two. A metric alone is the first dataset's."""
    for spelling in (name.removeprefix("eval/"), name):
        for dataset in datasets:
            if spelling.startswith(f"{dataset}/"):
                return dataset, spelling.removeprefix(f"{dataset}/")
    return datasets[0], name
