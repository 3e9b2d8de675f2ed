"""The training loop, for every task."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

from ds_train.checkpoint.resume import restore, save
from ds_train.config import Recipe
from ds_train.data.loader import MicroBatch, training_batches
from ds_train.data.mixture import Mixture
from ds_train.evaluate import evaluate
from ds_train.faults import Faults
from ds_train.objective import optimizer_step
from ds_train.run import Run
from ds_train.runtime.ranks import Ranks
from ds_train.runtime.zero import ZeroEngine
from ds_train.state import RunState
from ds_train.task import Engine
from ds_train.tracking.journal import Journal
from ds_train.weights import starting_weights

log = logging.getLogger(__name__)


def train(recipe: Recipe, engine_type: type[Engine[Any]], ranks: Ranks) -> None:
    with closing(Trainer(recipe, engine_type, ranks)) as trainer:
        steps = trainer.remaining_steps()
        with closing(training_batches(trainer.engine, trainer.mixture, steps, ranks)) as batches:
            trainer.take_steps(batches)
        log.info("%s is at step %d of %d", recipe.run.dir, trainer.state.step, trainer.mixture.total_steps)


class Trainer:
    def __init__(self, recipe: Recipe, engine_type: type[Engine[Any]], ranks: Ranks) -> None:
        self.recipe, self.ranks, self.run = recipe, ranks, Run(recipe)
        checkpoint = ranks.on_first(lambda: self.run.start(engine_type))
        self.engine = engine_type(recipe, self.run.assets)
        for dataset in [*self.run.train.values(), *self.run.val.values()]:
            self.engine.check_dataset(dataset)
        self.mixture = Mixture(recipe, self.run.train, self.engine.micro_batch)
        # Files that do not fit are refused before the model is built.
        first_weights = {} if checkpoint else starting_weights(self.engine)
        self.zero = ZeroEngine(self.engine, ranks, self.mixture.total_steps)
        if checkpoint:
            self.state = restore(self.zero, checkpoint)
        else:
            self.state = RunState()
            self.zero.load_weights(first_weights)
        self.journal = Journal(self.run, self.mixture, self.state, ranks)
        self.faults = Faults(recipe, self.state, self.journal.bad_sample)

    def remaining_steps(self) -> range:
        last = min(self.mixture.total_steps, self.recipe.run.stop_after or self.mixture.total_steps)
        return range(self.state.step + 1, last + 1)

    def take_steps(self, batches: Iterable[Sequence[MicroBatch]]) -> None:
        recipe, state, is_due = self.recipe, self.state, self.mixture.is_due
        for micro_batches in batches:
            state.step += 1
            result = optimizer_step(self.engine, self.zero, self.ranks, state.step, micro_batches)
            self.faults.count_skip(result.skipped)
            self.journal.step(result)
            self.faults.note_bad_samples(result.bad_samples)
            self.faults.stop_if_diverged()
            if self.run.val and is_due(recipe.eval.every, state.step):
                self.evaluate()
            # Saving comes last, so that a checkpoint's step is fully logged and evaluated.
            if is_due(recipe.checkpoint.every, state.step) or state.step == recipe.run.stop_after:
                with self.journal.pause():
                    self.journal.flush()
                    save(self.zero, self.run, state, self.ranks)

    def evaluate(self) -> None:
        gather = self.recipe.eval.gather
        with self.journal.pause(), self.zero.evaluating(gather) as model:
            report = self.faults.note_bad_samples
            self.journal.evaluation(
                evaluate(self.engine, model, self.run.val, self.ranks, report, not gather)
            )

    def close(self) -> None:
        self.journal.close()
        self.zero.close()
