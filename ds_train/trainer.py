"""The training loop, for every task."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from ds_train.advice import advising
from ds_train.best import note_best
from ds_train.checkpoint.formats.checks import never
from ds_train.checkpoint.resume import Start, begin
from ds_train.checkpoint.saver import Saver
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.config import Recipe
from ds_train.data.loader import MicroBatch, training_batches
from ds_train.data.mixture import Mixture
from ds_train.evaluate import DatasetPass
from ds_train.faults import Faults
from ds_train.interrupts import Interrupts
from ds_train.objective import optimizer_step
from ds_train.run import Run
from ds_train.runtime.guard import guarded
from ds_train.runtime.ranks import Ranks
from ds_train.runtime.zero import ZeroEngine
from ds_train.task import Engine
from ds_train.team import Interrupted
from ds_train.tensors import check_fit
from ds_train.tf32 import tf32_products
from ds_train.tracking.efficiency import Efficiency
from ds_train.tracking.journal import Journal
from ds_train.tracking.meter import Meter
from ds_train.tracking.profiler import Profiler
from ds_train.weights import first_model, model_shapes

log = logging.getLogger(__name__)


def train(recipe: Recipe, engine_type: type[Engine[Any]], ranks: Ranks) -> bool:
    """Returns False if the job was asked to stop before it was done."""
    run = Run(recipe)
    ranks.on_first(run.checkpoints)  # Nothing is written into a folder that is not this run's.
    tf32 = recipe.run.tf32 and not recipe.run.deterministic
    with guarded(recipe, ranks), advising(recipe), tf32_products(tf32):
        start = begin(run, engine_type, ranks)
        if start.is_finished:
            log.info("%s is already at its last step, %d", run.folder, start.state.step)
            return True
        with closing(Trainer(run, start, engine_type, ranks)) as trainer:
            return trainer.train()


class Trainer:
    def __init__(self, run: Run, start: Start, engine_type: type[Engine[Any]], ranks: Ranks) -> None:
        self.run, self.recipe, self.start, self.state, self.ranks = run, run.recipe, start, start.state, ranks
        self.engine = engine_type(self.recipe, run.assets)
        for dataset in [*run.train.values(), *run.val.values()]:
            self.engine.check_dataset(dataset)
        self.engine.start_training(list(run.train.values()))
        self.mixture = Mixture(self.recipe, run.train, self.state.mixture_start)
        if not start.resumes:
            self.mixture.check_steps_remain(self.state.step)
        self.zero = self._load_model()
        efficiency = Efficiency(self.recipe, lambda: engine_type(self.recipe, run.assets), ranks)
        self.journal = Journal(run, self.mixture, self.state, ranks, efficiency)
        self.meter, self.profiler = Meter(ranks.device), Profiler(self.recipe, ranks)
        self.faults = Faults(self.recipe, self.state, self.journal.bad_sample)
        self.saver = Saver(run, self.mixture, self.zero, ranks, self.journal.flush)
        self.interrupts = Interrupts(self.recipe, ranks)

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
        state, total = self.state, self.mixture.total_steps
        last = min(total, self.recipe.run.stop_after or total)
        if self.start.saved and not self.start.resumes:
            self.saver.save(state)  # From here on, a branch does not depend on its parent.
        if not self.interrupts.agree() and state.owes_evaluation:
            self._evaluate()
            self.saver.amend(state)
        steps = range(state.step + 1, 0 if self.interrupts.reason else last + 1)
        with closing(training_batches(self.engine, self.mixture, steps, self.ranks)) as batches:
            self.take_steps(batches)
        self.saver.finish()
        self.interrupts.acknowledge()
        is_done = state.step >= last and not state.owes_evaluation
        stopped = "" if is_done else f", stopped by {self.interrupts.reason}; the same command resumes it"
        log.info("%s is at step %d of %d%s", self.run.folder, state.step, total, stopped)
        return is_done

    def take_steps(self, batches: Iterable[Sequence[MicroBatch]]) -> None:
        recipe, state, is_due = self.recipe, self.state, self.mixture.is_due
        with self.ranks.pulse.within(recipe.patience):  # The first step also starts workers and kernels.
            for micro_batches in self.meter.waiting_for(batches):
                state.step += 1
                with self.profiler.step(state.step):
                    must_save = self._step(micro_batches)
                state.owes_evaluation = bool(self.run.val) and is_due(recipe.eval.every, state.step)
                if state.owes_evaluation and not self.interrupts.reason:
                    must_save |= self._evaluate()
                if recipe.checkpoint.keep_every and is_due(recipe.checkpoint.keep_every, state.step):
                    state.kept_steps.append(state.step)
                    must_save = True
                # Saving comes last, so that a checkpoint's step is fully logged and evaluated.
                is_last = self.interrupts.reason or state.step == recipe.run.stop_after
                if must_save or is_last or is_due(recipe.checkpoint.every, state.step):
                    with self._pause():
                        self.saver.save(state)
                if self.interrupts.reason:
                    break

    def _step(self, micro_batches: Sequence[MicroBatch]) -> bool:
        """Returns whether any rank asks for a save."""
        if not micro_batches:
            self.journal.skipped_step()
            return False

        def votes() -> dict[str, bool]:
            return {**self.interrupts.votes(), "save": self.saver.is_pressing()}

        result = optimizer_step(
            self.engine, self.zero, self.ranks, self.state.step, micro_batches, votes, self.meter
        )
        self.ranks.pulse.limit = self.recipe.run.hang_seconds
        self.faults.count_skip(result.skipped)
        self.journal.step(result, micro_batches[0])
        self.faults.note_bad_samples(result.merged.bad_samples)
        self.faults.stop_if_diverged()
        self.interrupts.decide(result.merged.votes)
        return "save" in result.merged.votes

    def _evaluate(self) -> bool:
        """Returns whether the step is a new best. A stop does not wait: the next job evaluates instead."""
        in_step, report, is_best = not self.zero.gathers, self.faults.note_bad_samples, False
        interrupted = self.interrupts.agree if in_step else self.interrupts.is_wanted_here
        with self._pause(), advising(self.recipe, training=False):
            with suppress(Interrupted), self.zero.evaluating(gather=not in_step) as model:
                results = {}
                for name, dataset in self.run.val.items():
                    one = DatasetPass(self.engine, model, dataset, self.ranks, report, interrupted, True)
                    results[name] = one.losses() if in_step else one.metrics()
                    if not in_step and (picture := one.preview()) is not None:
                        self.journal.preview(name, picture)
                results = self.ranks.on_first(lambda: results)  # Ranks must agree on the best, to the bit.
                self.journal.evaluation(results)
                is_best = note_best(self.run, self.state, results)
                self.state.owes_evaluation = False
            self.interrupts.agree()
        return is_best

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """For work that is not training, and may be slow."""
        with self.journal.pause(), self.ranks.pulse.within(self.recipe.patience):
            yield

    def close(self) -> None:
        self.profiler.close()
        self.saver.close()
        self.journal.close()
        self.zero.close()
