"""Record a trace of the steps in `log.profile`, on rank 0."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from data_tools.util.files import new_file
from ds_train.config import Recipe, step_range
from ds_train.distributed.ranks import Ranks
from ds_train.run.folder import PROFILES

log = logging.getLogger(__name__)


class Profiler:
    """Runs torch's profiler over a range of steps, and writes a Chrome trace into the run folder."""

    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        self._folder = recipe.run.dir / PROFILES
        self._wanted = (
            step_range(recipe.log.profile) if recipe.log.profile and ranks.is_rank_zero else range(0)
        )
        self._profile: torch.profiler.profile | None = None
        self._first = self._last = 0

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Surround a training step, and profile it if it is in the range."""
        if step not in self._wanted:
            yield
            return
        if not self._profile:
            self._first = step
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()
        self._last = step
        with torch.profiler.record_function(f"step {step}"):
            yield
        if step == self._wanted[-1]:
            self.close()

    def close(self) -> None:
        """Write the trace of the steps recorded so far, even if the job ends within the range."""
        profile, self._profile = self._profile, None
        if profile:
            profile.stop()
            path = self._folder / f"steps-{self._first}-{self._last}.json"
            with new_file(path, overwrite=True) as scratch:
                profile.export_chrome_trace(str(scratch))
            log.info("wrote %s; open it in Perfetto or chrome://tracing", path)
