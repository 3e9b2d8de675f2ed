"""Record a trace of the steps in `log.profile`, on the first rank."""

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
    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        self._folder = recipe.run.dir / PROFILES
        self._wanted = (
            step_range(recipe.log.profile) if recipe.log.profile and ranks.is_rank_zero else range(0)
        )
        self._profile: torch.profiler.profile | None = None
        self._first = self._last = 0

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step not in self._wanted:
            yield
            return
        if not self._profile:
            self._profile, self._first = torch.profiler.profile(record_shapes=True), step
            self._profile.start()
        self._last = step
        with torch.profiler.record_function(f"step {step}"):
            yield
        if step == self._wanted[-1]:
            self.close()

    def close(self) -> None:
        """A job that ends within the range keeps what it has."""
        profile, self._profile = self._profile, None
        if profile:
            profile.stop()
            path = self._folder / f"steps-{self._first}-{self._last}.json"
            with new_file(path, overwrite=True) as scratch:
                profile.export_chrome_trace(str(scratch))
            log.info("wrote %s; open it in Perfetto or chrome://tracing", path)
