"""Evaluate the model between training steps, log the results, and remember the best step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from data_tools.reader import Dataset
from ds_train.distributed.ranks import Ranks
from ds_train.run.folder import Run
from ds_train.run.state import RunState
from ds_train.task import Engine
from ds_train.tracking.metrics_logger import MetricsLogger
from ds_train.training import best_metrics
from ds_train.training.evaluation import DatasetPass
from ds_train.training.failure_limits import FailureLimits
from ds_train.training.oom_advice import with_oom_advice
from ds_train.training.stop_requests import StopRequests
from ds_train.zero.engine import ZeroEngine

# What the metrics of the averaged weights have before their names.
_EMA = "ema"


@dataclass
class Validation:
    """The evaluations of a training job. A ZeRO-3 model that is not gathered gives only its losses."""

    run: Run
    state: RunState
    engine: Engine[Any]
    zero: ZeroEngine
    ranks: Ranks
    logger: MetricsLogger
    limits: FailureLimits
    stop_requests: StopRequests
    match_classes: Callable[[Dataset], Dataset]

    def evaluate(self) -> None:
        """Evaluate on every validation set. A request to stop breaks it off, and the next job does it."""
        results, possible_names = self._score(averaged=False)
        rows = dict(results)
        if self.run.recipe.optim.ema:
            for name, metrics in self._score(averaged=True)[0].items():
                rows[f"{name}/{_EMA}"] = metrics
                results[name] = results[name] | {f"{_EMA}/{key}": value for key, value in metrics.items()}

        self.logger.evaluation(rows)
        self.logger.raise_failure()
        best_metrics.check_names(best_metrics.goals_of(self.run), self.state, self._with_ema(possible_names))
        best_metrics.update_best(self.run, self.state, results, gathered=self.zero.gathers)
        self.state.owes_evaluation = False
        self.stop_requests.agree()

    def _score(self, *, averaged: bool) -> tuple[dict[str, dict[str, float]], dict[str, list[str]]]:
        """Return each validation set's metrics, and the names of all that it could have had.

        Args:
            averaged: Whether to score the moving average of the weights, which draws no previews.
        """
        is_gathered = self.zero.gathers
        results = {}
        possible_names = {}
        with self._passes(averaged=averaged) as passes:
            for name, dataset_pass in passes.items():
                results[name] = dataset_pass.scores(losses_only=not is_gathered)
                possible_names[name] = list(dict.fromkeys([*results[name], *dataset_pass.loss_names]))
                preview = dataset_pass.preview() if is_gathered and not averaged else None
                if preview is not None:
                    self.logger.preview(name, preview)
            # Ranks must agree on the best, to the bit.
            return self.ranks.on_rank_zero(lambda: results), possible_names

    def _with_ema(self, names: dict[str, list[str]]) -> dict[str, list[str]]:
        """Add the names of the averaged weights' metrics to each validation set's, if the run has them."""
        if not self.run.recipe.optim.ema:
            return names
        return {dataset: [*own, *(f"{_EMA}/{name}" for name in own)] for dataset, own in names.items()}

    def check_best_metric_names(self) -> None:
        """Refuse a misspelt best metric from one micro-batch, unless only a whole evaluation can tell."""
        goals = [goal for goal in best_metrics.goals_of(self.run) if goal.metric != "loss"]
        has_own_metrics = self.zero.gathers and type(self.engine).evaluate is not Engine.evaluate
        if not goals or has_own_metrics:
            return
        possible_names = {}
        with self._passes() as passes:
            for name, dataset_pass in passes.items():
                trial = replace(dataset_pass, report=lambda bad_samples: None)
                trial.losses(micro_batches=1)
                possible_names[name] = [*trial.loss_names, "samples", "bad_samples"]
        best_metrics.check_names(goals, self.state, self._with_ema(possible_names))

    @contextmanager
    def _passes(self, *, averaged: bool = False) -> Iterator[dict[str, DatasetPass]]:
        """Put the model in evaluation mode, and yield a pass over each validation set."""
        recipe = self.run.recipe
        is_gathered = self.zero.gathers
        # Ranks that share a partitioned model must break off at the same micro-batch.
        should_stop = self.stop_requests.is_wanted_here if is_gathered else self.stop_requests.agree
        self.ranks.expect_all()
        with (
            self.logger.pause(),
            self.ranks.heartbeat.within(recipe.patience),
            with_oom_advice(recipe, training=False),
            self.zero.averaged() if averaged else nullcontext(),
            self.zero.evaluating(gather=is_gathered) as model,
            self.ranks.roll_call.patient(recipe.run.hang_seconds if is_gathered else 0),
        ):
            yield {
                name: DatasetPass(
                    self.engine,
                    model,
                    dataset,
                    self.ranks,
                    report=self.limits.note_bad_samples,
                    interrupted=should_stop,
                    in_training=True,
                    match_classes=self.match_classes,
                )
                for name, dataset in self.run.val.items()
            }
