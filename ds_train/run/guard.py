"""Protect a running job with the run folder's lock and the watchdog."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from ds_train.config import Recipe
from ds_train.distributed import launch
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.watchdog import watching, watching_run
from ds_train.modeling.precision import tf32_convolutions
from ds_train.run.lock import RunLock

log = logging.getLogger(__name__)


@contextmanager
def guarded(recipe: Recipe, ranks: Ranks) -> Iterator[None]:
    """Hold the run's lock and watch its ranks. An error in the block is reported once, and ends them all."""
    with ExitStack() as stack:
        job = ranks.on_rank_zero(lambda: stack.enter_context(closing(RunLock(recipe.run.dir))).number)
        warn_of_few_cores(recipe.data.workers)
        with watching_run(recipe.run.dir, job, ranks, recipe.patience):
            yield


@contextmanager
def watched(recipe: Recipe, ranks: Ranks) -> Iterator[None]:
    """Watch the ranks of `eval`, `predict` or `cache`, and have convolutions round as in the recipe's run."""
    with watching(ranks, recipe.patience), tf32_convolutions(recipe.run.allows_tf32):
        yield


def warn_of_few_cores(workers: int) -> None:
    """Warn if this machine gives the job fewer cores than it has ranks and loader workers."""
    ranks = launch.local_world()
    cores = round(launch.cores_per_rank() * ranks)
    if cores < ranks * (1 + workers):
        log.warning(
            "this machine runs %d ranks and %d loader workers on %d cores. Ask for more cores (from Slurm, "
            "with --cpus-per-gpu=%d), or lower data.workers",
            ranks,
            ranks * workers,
            cores,
            1 + workers,
        )
