"""Protect a running job with the run folder's lock and the watchdog."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from ds_train.config import Recipe
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.watchdog import Watchdog
from ds_train.run.lock import RunLock


@contextmanager
def guarded(recipe: Recipe, ranks: Ranks) -> Iterator[None]:
    """Hold the run's lock and watch its ranks. An error in the block is reported once, and ends them all."""
    with ExitStack() as stack:
        job = ranks.on_rank_zero(lambda: stack.enter_context(closing(RunLock(recipe.run.dir))).number)
        with ranks.heartbeat.within(recipe.patience), Watchdog(recipe.run.dir, job, ranks, recipe.patience):
            yield
