"""The training loop, for every task.

Start reading at `Trainer.take_steps`. One optimizer step, with the scaling of its gradients, is in
`training/step.py`, and saving is in `training/saver.py`.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_tools.errors import UserError, first_line
from ds_train.checkpoint.saved import CHECKPOINTS, checkpoint_name
from ds_train.config import Recipe
from ds_train.data.loader import MicroBatch, training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed import signals
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.roll_call import Interrupted
from ds_train.modeling.building import make_engine
from ds_train.modeling.precision import tf32_convolutions, tf32_products
from ds_train.run.folder import Run
from ds_train.run.guard import guarded
from ds_train.run.restore import download_start
from ds_train.run.state import RunState
from ds_train.run.uploader import Uploader
from ds_train.task import Engine
from ds_train.tracking.efficiency import Efficiency
from ds_train.tracking.meter import Meter
from ds_train.tracking.metrics_logger import MetricsLogger
from ds_train.tracking.profiler import Profiler
from ds_train.training import best_metrics, datasets, early_stopping
from ds_train.training.failure_limits import FailureLimits
from ds_train.training.hooks import Event, find_hooks
from ds_train.training.oom_advice import with_oom_advice
from ds_train.training.resume import Start, begin, load_model
from ds_train.training.saver import Saver
from ds_train.training.step import TrainingStep, check_counts
from ds_train.training.stop_requests import StopRequests
from ds_train.training.validation import Validation

log = logging.getLogger(__name__)


def train(recipe: Recipe, engine_type: type[Engine[Any]], ranks: Ranks, hooks: Sequence[Any] = ()) -> bool:
    """Start or resume a run on this rank, and train until it ends or is asked to stop.

    Args:
        hooks: Objects to call besides the modules of `run.hooks`.

    Returns:
        Whether the run reached its last step, or stopped early. If not, the same call resumes it.
    """
    stop_requests = StopRequests(recipe, ranks)
    with suppress(Interrupted):
        with stop_requests.ending_together():
            run = Run(recipe)
            find_hooks(recipe.run.hooks, hooks)  # A mistake in them shows before the folder changes.
            ranks.on_rank_zero(run.checkpoints)  # Refuses a folder that holds another run.
        with (
            guarded(recipe, ranks),
            Uploader(run, ranks) as uploader,
            with_oom_advice(recipe),
            tf32_products(recipe.run.allows_tf32),
            tf32_convolutions(recipe.run.allows_tf32),
            suppress(Interrupted),
        ):
            with stop_requests.ending_together():
                download_start(run, ranks)
                datasets.number_classes(run, ranks)
                start = begin(run, engine_type, ranks)
            uploader.start()
            if start.is_finished:
                log.info("%s is already at its last step, %d", run.folder, start.state.step)
                return True
            early_stopping.decide(recipe.eval.early_stopping, start.state)
            if start.state.stopped_early:
                _report_early_stop(run, start.state)
                return True
            with closing(Trainer(run, start, engine_type, ranks, hooks)) as trainer:
                return trainer.train()

    stop_requests.agree()
    stop_requests.remove_stop_file()
    stop_requests.record()
    log.info(
        "%s was stopped by %s before a step; the same command resumes it",
        recipe.run.dir,
        stop_requests.reason,
    )
    return False


def _report_early_stop(run: Run, state: RunState) -> None:
    log.info(
        "%s stopped early at step %d: %s. To go on, raise eval.early_stopping.patience, or branch",
        run.folder,
        state.step,
        state.stopped_early,
    )


class Trainer:
    """One rank's part in a job: it builds the model, and then steps, evaluates and saves.

    Args:
        run: The run's recipe, datasets and folder.
        start: The state and the checkpoint to start from.
        hooks: Objects to call besides the modules of `run.hooks`.
    """

    def __init__(
        self, run: Run, start: Start, engine_type: type[Engine[Any]], ranks: Ranks, hooks: Sequence[Any] = ()
    ) -> None:
        self.run = run
        self.recipe = recipe = run.recipe
        self.state = state = start.state
        self.ranks = ranks = replace(ranks, is_exact=recipe.run.deterministic)
        self.stop_requests = StopRequests(recipe, ranks)
        self._exit_status = signals.FAILED  # Until `train` returns.
        self._starts_a_branch = start.saved is not None and not start.resumes
        if recipe.eval.at_start and not start.resumes:
            state.owes_evaluation = True

        with self.stop_requests.ending_together():
            self._hooks = find_hooks(recipe.run.hooks, hooks)
            self.engine = make_engine(engine_type, recipe, run.assets)
            match_classes = datasets.prepare(run, start, self.engine, ranks)
        self.mixture = Mixture(
            recipe, run.train, state.mixture_start, self.engine.training_rows, state.order_version
        )
        if not start.resumes:
            self.mixture.check_new_run(state.step)
        total_steps = self.mixture.total_steps
        self.last_step = min(total_steps, recipe.run.stop_after or total_steps)

        self.zero = load_model(self.engine, start, ranks, total_steps)
        self.meter = Meter(ranks.device)
        self.training_step = TrainingStep(self.engine, self.zero, ranks, self.meter)
        self.profiler = Profiler(recipe, ranks)
        efficiency = Efficiency(recipe, lambda: engine_type(recipe, run.assets), ranks)
        self.logger = MetricsLogger(run, self.mixture, state, ranks, efficiency)
        self.limits = FailureLimits(recipe, state, self.logger.bad_sample)
        self.saver = Saver(run, self.mixture, self.zero, ranks, self.logger.flush)
        self.validation = Validation(
            run,
            state,
            self.engine,
            self.zero,
            ranks,
            self.logger,
            self.limits,
            self.stop_requests,
            match_classes,
        )

        if start.saved and start.resumes:
            self.saver.saved_step = state.step
            best_metrics.recall_settings(state, start.saved.recipe, recipe)
        self._last_announced_save = self.saver.saved_step
        start.release()

    def train(self) -> bool:
        """Train to the last step, and return whether it was reached. However it ends, it saves first."""
        # The loader is closed after saving, because a worker that is stuck makes closing slow.
        with ExitStack() as stack:
            try:
                with self.stop_requests.ending_together(), with_oom_advice(self.recipe):
                    self._before_first_step()
                    last_step = 0 if self._is_stopping else self.last_step
                    steps = range(self.state.step + 1, last_step + 1)
                    batches = training_batches(self.engine, self.mixture, steps, self.ranks)
                    self.take_steps(stack.enter_context(closing(batches)))
                    self.ranks.expect_all()
                    self.saver.finish()
                    self.logger.raise_failure()
            except Interrupted:
                self.stop_requests.agree()
                self._save_and_wait()
                with self.ranks.roll_call.sharing_errors():
                    self._announce_save()
            except Exception:
                self._save_after_error()
                raise

        self.stop_requests.remove_stop_file()
        if self.state.stopped_early and self.state.step < self.mixture.total_steps:
            _report_early_stop(self.run, self.state)
            self._exit_status = 0
            return True
        is_done = self.state.step >= self.last_step and not self.state.owes_evaluation
        if not is_done:
            self.stop_requests.record()
        stopped = "" if is_done else f", stopped by {self.stop_requests.reason}; the same command resumes it"
        log.info(
            "%s is at step %d of %d%s", self.run.folder, self.state.step, self.mixture.total_steps, stopped
        )
        self._exit_status = 0 if is_done else signals.STOPPED
        return is_done

    def take_steps(self, batches: Iterable[Sequence[MicroBatch]]) -> None:
        """Take a step for each list of micro-batches, evaluating and saving when they are due."""
        state = self.state
        with self.ranks.heartbeat.within(self.recipe.patience):  # The first step also starts workers.
            for micro_batches in self.meter.waiting_for(batches):
                with self.profiler.step(state.step + 1):
                    votes = self._take_step(micro_batches)

                if state.owes_evaluation and not self.stop_requests.reason:
                    if state.step == self.last_step:
                        self._save()  # Not even a kill during the last evaluation may cost the run.
                    self._evaluate()

                # Saving comes last, so that a checkpoint's step is fully logged and evaluated.
                if "save" in votes or self._is_save_due():
                    self._save()
                    self._announce_save()
                if self._is_stopping:
                    break

    @property
    def _is_stopping(self) -> bool:
        return bool(self.stop_requests.reason or self.state.stopped_early)

    def _before_first_step(self) -> None:
        """Save a new branch, and do `eval.at_start`'s evaluation or one that the last job left out."""
        if self._starts_a_branch:
            self.saver.save(self.state)  # From here on, it does not depend on its parent.
            self._announce_save()
        if self.stop_requests.agree():
            return
        self.validation.check_best_metric_names()
        if self.state.owes_evaluation:
            self._evaluate()
            if self.state.step or self.state.best:  # First weights are worth saving only as the best so far.
                self.saver.save(self.state)
                self._announce_save()

    def _take_step(self, micro_batches: Sequence[MicroBatch]) -> set[str]:
        """Take the next step and log it. A step in `train.skip` has no micro-batches.

        Returns:
            What any rank voted for during the step: to save, or a reason to stop.
        """
        self._check_batches(micro_batches)
        if not micro_batches:
            self._count_step(has_targets=False)
            self.logger.skipped_step()
            self.logger.raise_failure()
            return set()

        result = self.training_step.run(self.state.step + 1, micro_batches, self._votes)
        totals = result.merged.totals
        self._count_step(
            has_targets=any(weight and totals[term][1] for term, weight in result.weights.items())
        )
        self.ranks.heartbeat.limit = self.recipe.run.hang_seconds

        self.limits.count_skip(result.skipped)
        self.logger.step(result, micro_batches[0])
        self.limits.note_bad_samples(result.merged.bad_samples)
        self.stop_requests.decide(result.merged.votes)
        self.logger.raise_failure()
        self.limits.stop_if_diverged(self.mixture.total_steps)
        self.limits.stop_if_nothing_counts(result.weights, self.last_step)
        rates = {f"lr/{group}": rate for group, rate in result.rates.items()}
        self._call_hooks("after_step", {**result.means, **rates, "grad_norm": result.update.grad_norm})
        return result.merged.votes

    def _evaluate(self) -> None:
        self.logger.evaluated = {}
        self.validation.evaluate()
        self._call_hooks("after_evaluation", self.logger.evaluated)

    def _announce_save(self) -> None:
        """Call the `after_save` hooks once for the latest checkpoint. Training waits until it is written."""
        step = self.saver.saved_step
        if not self._hooks["after_save"] or step is None or step == self._last_announced_save:
            return
        self._last_announced_save = step
        with self._paused():
            self.saver.finish()
        self._call_hooks("after_save", {}, self.run.folder / CHECKPOINTS / checkpoint_name(step))

    def _call_hooks(self, moment: str, metrics: Mapping[str, float], checkpoint: Path | None = None) -> None:
        """Call the users' hooks for this moment. An error on any rank ends the job, which saves first."""
        if not self._hooks[moment]:
            return
        event = Event(
            step=self.state.step,
            metrics=metrics,
            checkpoint=checkpoint,
            folder=self.run.folder,
            rank=self.ranks.rank,
            _zero=self.zero,
            _log=self.logger.from_hook,
        )
        with self._paused(), self.ranks.roll_call.patient(self.recipe.run.hang_seconds):
            for hook in self._hooks[moment]:
                hook(event)
            self.logger.raise_failure()
            self.ranks.expect_all()

    def _votes(self) -> dict[str, bool]:
        return {**self.stop_requests.votes(), "save": self.saver.wants_to_save()}

    def _check_batches(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Raise on all ranks unless each has its micro-batches for the step, and can use them."""
        check_counts(self.engine, micro_batches)
        own = [sample for micro_batch in micro_batches for sample in micro_batch.bad_samples]
        bad_samples = [sample for of_rank in self.ranks.roll_call(own) for sample in of_rank]
        fingerprints = [dataset.manifest.fingerprint for dataset in self.run.train.values()]
        self.limits.check_step(bad_samples, fingerprints, is_last=self.state.step + 1 == self.last_step)

    def _count_step(self, *, has_targets: bool) -> None:
        """Move the run's state on by one step."""
        state = self.state
        state.step += 1
        self.ranks.heartbeat.finish_step(state.step)
        state.empty_steps += not has_targets
        state.owes_evaluation = bool(self.run.val) and self.mixture.is_due(self.recipe.eval.every, state.step)
        keep_every = self.recipe.checkpoint.keep_every
        if keep_every and self.mixture.is_due(keep_every, state.step):
            state.kept_steps.append(state.step)

    def _is_save_due(self) -> bool:
        step = self.state.step
        is_last = step == self.last_step or self._is_stopping
        is_kept = step in self.state.kept_steps or any(
            best["step"] == step for best in self.state.best.values()
        )
        return is_last or is_kept or self.mixture.is_due(self.recipe.checkpoint.every, step)

    def _save(self) -> None:
        with self._paused():
            self.saver.save(self.state)

    def _save_and_wait(self, *, prune: bool = True) -> None:
        if self.state.step:
            with self._paused():
                self.saver.save(self.state, prune=prune)
                self.saver.finish()

    def _save_after_error(self) -> None:
        """Save the last finished step, if all ranks can. Older checkpoints stay, to go back to."""
        if not self.ranks.roll_call.all_know:
            return  # Some rank is caught in a collective.
        if any(self.ranks.gather(self.training_step.is_updating)) or not self.state.has_counted:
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

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Stop the clock of training speed, and allow the watchdog's longer limit."""
        with self.logger.pause(), self.ranks.heartbeat.within(self.recipe.patience):
            yield

    def close(self) -> None:
        """Finish writing, and release DeepSpeed's memory."""
        self.profiler.close()
        self.saver.close()
        self.logger.close(self._exit_status)
        self.zero.close()
