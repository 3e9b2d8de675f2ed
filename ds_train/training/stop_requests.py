"""Reasons to stop early. Each reaches the ranks at different times, or only some, so they vote."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from data_tools.storage.waiting import giving_up_when
from ds_train.config import Recipe
from ds_train.distributed import signals
from ds_train.distributed.ranks import Ranks

STOP_FILES = ("STOP", "stop")
_REASONS = ("a signal", "the stop file", "run.max_minutes")
# Rank 0 always looks for the stop file. The others spare the file system.
_SECONDS_PER_LOOK = 10.0


class StopRequests:
    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        self._ranks, self._files = ranks, [recipe.run.dir / name for name in STOP_FILES]
        self._deadline = psutil.Process().create_time() + 60 * (recipe.run.max_minutes or float("inf"))
        self._has_file, self._next_look = False, 0.0
        # Why all ranks are stopping, once they have agreed to.
        self.reason: str | None = None

    def votes(self) -> dict[str, bool]:
        if not self._has_file and (self._ranks.is_rank_zero or time.monotonic() > self._next_look):
            self._has_file = any(map(Path.exists, self._files))
            self._next_look = time.monotonic() + _SECONDS_PER_LOOK
        wishes = bool(signals.received), self._has_file, time.time() >= self._deadline
        return dict(zip(_REASONS, wishes, strict=True))

    def is_wanted_here(self) -> bool:
        """Whether this rank should break off what it is doing: it is asked to stop, or another has."""
        return any(self.votes().values()) or self._ranks.roll_call.has_another_failed()

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        """In this block, a stop breaks off any wait for data, and what one rank raises, all raise."""
        with self._ranks.roll_call.sharing_errors(), giving_up_when(self._ends_the_wait):
            yield

    def _ends_the_wait(self) -> bool:
        """A rank that is waiting looks for the stop file more often, as rank 0 may be waiting for it."""
        self._next_look = min(self._next_look, time.monotonic() + 1)
        return self.is_wanted_here()

    def decide(self, cast: Collection[str]) -> None:
        """`cast` has each vote that any rank gave."""
        self.reason = self.reason or next((reason for reason in _REASONS if reason in cast), None)

    def agree(self) -> bool:
        """Hold a vote of its own. A training step's rides on its other sums."""
        self.decide(
            {reason for votes in self._ranks.gather(self.votes()) for reason in votes if votes[reason]}
        )
        return bool(self.reason)

    def acknowledge(self) -> None:
        """A stop file stops one job, and not its restart."""
        for path in self._files if self.reason and self._ranks.is_rank_zero else ():
            with suppress(OSError):
                path.unlink()
