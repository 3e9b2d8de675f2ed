"""The training loop, for every task."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from data_tools.errors import UserError, first_line
from data_tools.reader import Dataset
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.config import Recipe
from ds_train.data import classes
from ds_train.data.loader import MicroBatch, training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.roll_call import Interrupted
from ds_train.modeling.building import model_shapes
from ds_train.modeling.first_weights import first_model
from ds_train.modeling.precision import tf32_products
from ds_train.run.folder import Run
from ds_train.run.guard import guarded
from ds_train.task import Engine
from ds_train.tensors.formats.checks import never
from ds_train.tensors.stored import check_fit
from ds_train.tracking.efficiency import Efficiency
from ds_train.tracking.meter import Meter
from ds_train.tracking.metrics_logger import MetricsLogger
from ds_train.tracking.profiler import Profiler
from ds_train.training import best_metrics
from ds_train.training.evaluation import DatasetPass
from ds_train.training.failure_limits import FailureLimits
from ds_train.training.loss_totals import check_counts
from ds_train.training.oom_advice import with_oom_advice
from ds_train.training.resume import Start, begin
from ds_train.training.saver import Saver
from ds_train.training.step import optimizer_step
from ds_train.training.stop_requests import StopRequests
from ds_train.zero.engine import ZeroEngine

log = logging.getLogger(__name__)


def train(recipe: Recipe, engine_type: type[Engine[Any]], ranks: Ranks) -> bool:
    """Returns False if the job was asked to stop before it was done."""
    stop_requests = StopRequests(recipe, ranks)
    tf32 = recipe.run.tf32 and not recipe.run.deterministic
    with suppress(Interrupted):
        with stop_requests.ending_together():
            run = Run(recipe)
            ranks.on_rank_zero(run.checkpoints)  # Nothing is written into a folder that is not this run's.
        with guarded(recipe, ranks), with_oom_advice(recipe), tf32_products(tf32), suppress(Interrupted):
            with stop_requests.ending_together():
                table = ranks.on_rank_zero(lambda: classes.new_table(run.train.values(), recipe.init.weights))
                run.train = {name: classes.renumbered(one, table) for name, one in run.train.items()}
                start = begin(run, engine_type, ranks)
            if start.is_finished:
                log.info("%s is already at its last step, %d", run.folder, start.state.step)
                return True
            with closing(Trainer(run, start, engine_type, ranks)) as trainer:
                return trainer.train()
    stop_requests.agree()
    stop_requests.acknowledge()
    log.info(
        "%s was stopped by %s before a step; the same command resumes it",
        recipe.run.dir,
        stop_requests.reason,
    )
    return False


class Trainer:
    def __init__(self, run: Run, start: Start, engine_type: type[Engine[Any]], ranks: Ranks) -> None:
        self.run, self.recipe, self.start, self.state, self.ranks = run, run.recipe, start, start.state, ranks
        self.stop_requests = StopRequests(self.recipe, ranks)
        with self.stop_requests.ending_together():
            self.engine = engine_type(self.recipe, run.assets)
            self._meet_data()
        self.mixture = Mixture(self.recipe, run.train, self.state.mixture_start)
        if not start.resumes:
            self.mixture.check_steps_remain(self.state.step)
        self.last_step = min(self.mixture.total_steps, self.recipe.run.stop_after or self.mixture.total_steps)
        self.zero = self._load_model()
        efficiency = Efficiency(self.recipe, lambda: engine_type(self.recipe, run.assets), ranks)
        self.metrics_logger = MetricsLogger(run, self.mixture, self.state, ranks, efficiency)
        self.meter, self.profiler = Meter(ranks.device), Profiler(self.recipe, ranks)
        self.faults = FailureLimits(self.recipe, self.state, self.metrics_logger.bad_sample)
        self.saver = Saver(run, self.mixture, self.zero, ranks, self.metrics_logger.flush)
        if start.saved and start.resumes:
            self.saver.saved_step = self.state.step
            best_metrics.recall_settings(self.state, start.saved.recipe, self.recipe)
        # False while an update is under way, when the weights belong to no step.
        self._is_sound = True
        start.release()

    def _meet_data(self) -> None:
        """Give all datasets one numbering of classes, and refuse those that would end the job later."""
        run = self.run
        self._classes = self.ranks.on_rank_zero(self._keep_class_table)
        run.train = {name: self._match_classes(dataset) for name, dataset in run.train.items()}
        for dataset in [*run.train.values(), *run.val.values()]:
            self.ranks.on_rank_zero(dataset.check_shards)
            self.engine.check_dataset(dataset)
        self.engine.start_training(list(run.train.values()))
        run.val = {name: self._match_classes(dataset) for name, dataset in run.val.items()}
        self._fingerprints = [dataset.manifest.fingerprint for dataset in run.train.values()]

    def _keep_class_table(self) -> list[str]:
        table = classes.table_of(self.start.saved) if self.start.saved else []
        table = table or classes.new_table(self.run.train.values(), self.recipe.init.weights)
        if table:
            classes.write_table(table, self.run.assets)
        return table

    def _match_classes(self, dataset: Dataset) -> Dataset:
        return classes.matched(dataset, self._classes, self.engine)

    def _load_model(self) -> ZeroEngine:
        """Files that do not fit are refused before the model is built."""
        checkpoint = ZeroCheckpoint(self.start.saved.path, never) if self.start.saved else None
        if checkpoint:
            check_fit(checkpoint.folder, checkpoint.weights, model_shapes(self.engine))
        first = first_model(self.engine, checkpoint.weights if checkpoint else None)
        zero = ZeroEngine(self.engine, first, self.ranks, self.mixture.total_steps)
        if checkpoint:
            zero.load_optimizer(checkpoint.optimizer, self.state.loss_scaler, self.state.step)
        return zero

    def train(self) -> bool:
        """Train to the last step, and return whether it was reached. However it ends, it saves first."""
        state = self.state
        # The loader is closed after saving, because a worker that is stuck makes that slow.
        with ExitStack() as stack:
            try:
                with self.stop_requests.ending_together(), with_oom_advice(self.recipe):
                    steps = self._steps_to_take()
                    batches = training_batches(self.engine, self.mixture, steps, self.ranks)
                    self.take_steps(stack.enter_context(closing(batches)))
                    self.ranks.expect_all()
                    self.saver.finish()
                    self.metrics_logger.raise_failure()
            except Interrupted:
                self.stop_requests.agree()
                self._save_and_wait()
            except Exception:
                self._save_after_error()
                raise
        self.stop_requests.acknowledge()
        is_done = state.step >= self.last_step and not state.owes_evaluation
        stopped = "" if is_done else f", stopped by {self.stop_requests.reason}; the same command resumes it"
        log.info("%s is at step %d of %d%s", self.run.folder, state.step, self.mixture.total_steps, stopped)
        return is_done

    def _steps_to_take(self) -> range:
        """Do what comes before this job's first step, and return the steps that it should take."""
        state = self.state
        if self.start.saved and not self.start.resumes:
            self.saver.save(state)  # From here on, a branch does not depend on its parent.
        if not self.stop_requests.agree():
            self._check_best_metrics()
            if state.owes_evaluation:
                self._evaluate()
                self.saver.save(state)
        return range(state.step + 1, 0 if self.stop_requests.reason else self.last_step + 1)

    def _save_and_wait(self, prune: bool = True) -> None:
        if self.state.step:
            with self._pause():
                self.saver.save(self.state, prune=prune)
                self.saver.finish()

    def _save_after_error(self) -> None:
        """Save the last finished step, if all ranks can. Older checkpoints stay, to go back to."""
        if not self.ranks.roll_call.all_know or not all(self.ranks.gather(self._is_sound)):
            return
        if not self.state.has_counted:
            return
        with suppress(UserError):
            self.saver.finish()  # If that save failed, this one takes its place.
        try:
            with self.ranks.roll_call.sharing_errors():
                self._save_and_wait(prune=False)
        except Exception as error:
            log.warning("saving after the error below failed too: %s", first_line(error))
        else:
            log.info(
                "saved step %d; once the error below is put right, the same command resumes", self.state.step
            )

    def take_steps(self, batches: Iterable[Sequence[MicroBatch]]) -> None:
        recipe, state, is_due = self.recipe, self.state, self.mixture.is_due
        with self.ranks.heartbeat.within(recipe.patience):  # The first step also starts workers and kernels.
            for micro_batches in self.meter.waiting_for(batches):
                with self.profiler.step(state.step + 1):
                    must_save = self._step(micro_batches)
                if state.owes_evaluation and not self.stop_requests.reason:
                    if state.step == self.last_step:
                        self._save()  # Not even a kill during the last evaluation may cost the run.
                    must_save |= self._evaluate()
                # Saving comes last, so that a checkpoint's step is fully logged and evaluated.
                is_last = self.stop_requests.reason or state.step == self.last_step
                if must_save or is_last or is_due(recipe.checkpoint.every, state.step):
                    self._save()
                if self.stop_requests.reason:
                    break

    def _save(self) -> None:
        with self._pause():
            self.saver.save(self.state)

    def _step(self, micro_batches: Sequence[MicroBatch]) -> bool:
        """Take the next step, record it, and return whether it must be saved."""
        weights = self._check_batches(micro_batches)
        if not micro_batches:
            must_keep = self._advance(has_counted=False)
            self.metrics_logger.skipped_step()
            self.metrics_logger.raise_failure()
            return must_keep

        def votes() -> dict[str, bool]:
            cast = {**self.stop_requests.votes(), "save": self.saver.is_pressing()}
            self._is_sound = False  # The votes are cast just before the update.
            return cast

        result = optimizer_step(
            self.engine, self.zero, self.ranks, self.state.step + 1, micro_batches, votes, self.meter
        )
        totals = result.merged.totals
        must_keep = self._advance(has_counted=any(weights[term] and totals[term][1] for term in weights))
        self._is_sound = True
        self.ranks.heartbeat.limit = self.recipe.run.hang_seconds
        self.faults.count_skip(result.skipped)
        self.metrics_logger.step(result, micro_batches[0])
        self.faults.note_bad_samples(result.merged.bad_samples)
        self.stop_requests.decide(result.merged.votes)
        self.metrics_logger.raise_failure()
        self.faults.stop_if_diverged(self.mixture.total_steps)
        self.faults.stop_if_nothing_counts(weights, self.last_step)
        return must_keep or "save" in result.merged.votes

    def _check_batches(self, micro_batches: Sequence[MicroBatch]) -> Mapping[str, float]:
        """Go on only if every rank has a step's batches and can use them. Returns the loss terms' weights."""
        weights = self.engine.weights(micro_batches[0].job.context) if micro_batches else {}
        check_counts(weights, micro_batches)
        own = [sample for micro_batch in micro_batches for sample in micro_batch.bad_samples]
        bad_samples = [sample for part in self.ranks.roll_call(own) for sample in part]
        self.faults.check_step(bad_samples, self._fingerprints, is_last=self.state.step + 1 == self.last_step)
        return weights

    def _advance(self, has_counted: bool) -> bool:
        """Count a step as finished, and return whether its checkpoint is one to keep."""
        recipe, state = self.recipe, self.state
        state.step += 1
        state.empty_steps += not has_counted
        state.owes_evaluation = bool(self.run.val) and self.mixture.is_due(recipe.eval.every, state.step)
        keep_every = recipe.checkpoint.keep_every
        must_keep = bool(keep_every) and self.mixture.is_due(keep_every, state.step)
        if must_keep:
            state.kept_steps.append(state.step)
        return must_keep

    def _evaluate(self) -> bool:
        """Returns whether the step is a new best. A stop does not wait: the next job evaluates instead."""
        gathers = self.zero.gathers
        results, names = {}, {}
        with self._evaluating() as start_pass:
            for name, dataset in self.run.val.items():
                one = start_pass(dataset)
                results[name] = one.scores(losses_only=not gathers)
                names[name] = dict.fromkeys([*results[name], *one.loss_names])
                picture = one.preview() if gathers else None
                if picture is not None:
                    self.metrics_logger.preview(name, picture)
            results = self.ranks.on_rank_zero(lambda: results)  # Ranks must agree on the best, to the bit.
            self.metrics_logger.evaluation(results)
            self.metrics_logger.raise_failure()
            best_metrics.check_names(best_metrics.goals_of(self.run), self.state, names)
            is_best = best_metrics.note_best(self.run, self.state, results, gathered=gathers)
            self.state.owes_evaluation = False
            self.stop_requests.agree()
        return is_best

    def _check_best_metrics(self) -> None:
        """Refuse a misspelt metric now, from one micro-batch, unless only a whole evaluation can tell."""
        goals = [goal for goal in best_metrics.goals_of(self.run) if goal.metric != "loss"]
        has_own_metrics = self.zero.gathers and type(self.engine).evaluate is not Engine.evaluate
        if not goals or has_own_metrics:
            return
        names = {}
        with self._evaluating() as start_pass:
            for name, dataset in self.run.val.items():
                one = replace(start_pass(dataset), report=lambda samples: None)
                one.losses(micro_batches=1)
                names[name] = [*one.loss_names, "samples", "bad_samples"]
        best_metrics.check_names(goals, self.state, names)

    @contextmanager
    def _evaluating(self) -> Iterator[Callable[[Dataset], DatasetPass]]:
        """Put the model in evaluation mode, and yield what starts a pass over a dataset with it."""
        gathers = self.zero.gathers
        self.ranks.expect_all()
        with (
            self._pause(),
            with_oom_advice(self.recipe, training=False),
            self.zero.evaluating(gather=gathers) as model,
            self.ranks.roll_call.patient(self.recipe.run.hang_seconds if gathers else 0),
        ):
            yield lambda dataset: DatasetPass(
                self.engine,
                model,
                dataset,
                self.ranks,
                report=self.faults.note_bad_samples,
                interrupted=self.stop_requests.is_wanted_here if gathers else self.stop_requests.agree,
                in_training=True,
                match_classes=self._match_classes,
            )

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """For work that is not training, and may be slow."""
        with self.metrics_logger.pause(), self.ranks.heartbeat.within(self.recipe.patience):
            yield

    def close(self) -> None:
        self.profiler.close()
        self.saver.close()
        self.metrics_logger.close()
        self.zero.close()
