"""What protects a job while it runs: the run folder's lock, and the watchdog."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from ds_train.config import Recipe
from ds_train.runtime.lock import RunLock
from ds_train.runtime.ranks import Ranks
from ds_train.runtime.watchdog import Watchdog


@contextmanager
def guarded(recipe: Recipe, ranks: Ranks) -> Iterator[None]:
    """An error in this block is reported once, and ends every rank."""
    with ExitStack() as stack:
        job = ranks.on_first(lambda: stack.enter_context(closing(RunLock(recipe.run.dir))).number)
        with ranks.pulse.within(recipe.patience), Watchdog(recipe.run.dir, job, ranks, recipe.patience):
            yield
