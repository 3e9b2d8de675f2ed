"""Evaluate the model between training steps, log the results, and remember the best step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
        is_gathered = self.zero.gathers
        results = {}
        possible_names = {}
        with self._passes() as passes:
            for name, dataset_pass in passes.items():
                results[name] = dataset_pass.scores(losses_only=not is_gathered)
                possible_names[name] = dict.fromkeys([*results[name], *dataset_pass.loss_names])
                preview = dataset_pass.preview() if is_gathered else None
                if preview is not None:
                    self.logger.preview(name, preview)

            results = self.ranks.on_rank_zero(lambda: results)  # Ranks must agree on the best, to the bit.
            self.logger.evaluation(results)
            self.logger.raise_failure()
            best_metrics.check_names(best_metrics.goals_of(self.run), self.state, possible_names)
            best_metrics.update_best(self.run, self.state, results, gathered=is_gathered)
            self.state.owes_evaluation = False
            self.stop_requests.agree()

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
        best_metrics.check_names(goals, self.state, possible_names)

    @contextmanager
    def _passes(self) -> Iterator[dict[str, DatasetPass]]:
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
