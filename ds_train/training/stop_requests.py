"""Requests to stop a job early: a signal, a stop file, or the time limit.

A request reaches the ranks at different times, or only some of them, so they vote on it.
"""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from data_tools.storage.waiting import giving_up_when
from ds_train.config import Recipe
from ds_train.distributed import launch, signals
from ds_train.distributed.ranks import Ranks
from ds_train.util.ending import record_ending

STOP_FILES = ("STOP", "stop")
_REASONS = ("a signal", "the stop file", "run.max_minutes")
# Rank 0 looks for the stop file at every step. The others look this often, to spare the file system.
_SECONDS_PER_LOOK = 10.0


class StopRequests:
    """One rank's view of whether the job should stop.

    Attributes:
        reason: Why all ranks are stopping, once they have agreed to.
    """

    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        self._ranks = ranks
        self._folder = recipe.run.dir
        self._files = [recipe.run.dir / name for name in STOP_FILES]
        self._deadline = launch.job_started() + 60 * (recipe.run.max_minutes or math.inf)
        self._has_stop_file = False
        self._next_look = 0.0
        self.reason: str | None = None

    def votes(self) -> dict[str, bool]:
        """Say, for each reason to stop, whether this rank has it."""
        is_time_to_look = self._ranks.is_rank_zero or time.monotonic() > self._next_look
        if is_time_to_look and not self._has_stop_file:
            self._has_stop_file = any(path.exists() for path in self._files)
            self._next_look = time.monotonic() + _SECONDS_PER_LOOK
        wishes = (bool(signals.received), self._has_stop_file, time.time() >= self._deadline)
        return dict(zip(_REASONS, wishes, strict=True))

    def decide(self, carried: Collection[str]) -> None:
        """Set `reason` from the votes that any rank gave. A step's votes travel with its losses."""
        self.reason = self.reason or next((reason for reason in _REASONS if reason in carried), None)

    def agree(self) -> bool:
        """Hold a vote outside a step, and return whether the job stops."""
        votes_by_rank = self._ranks.gather(self.votes())
        self.decide({reason for votes in votes_by_rank for reason in votes if votes[reason]})
        return bool(self.reason)

    def is_wanted_here(self) -> bool:
        """Whether this rank should break off what it is doing: it is asked to stop, or another has failed."""
        return any(self.votes().values()) or self._ranks.roll_call.has_another_failed()

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        """In this block, let a stop break off any wait for data, and raise one rank's error on all."""

        def should_give_up() -> bool:
            # A waiting rank looks for the stop file every second, as rank 0 may be waiting for it.
            self._next_look = min(self._next_look, time.monotonic() + 1)
            return self.is_wanted_here()

        with self._ranks.roll_call.sharing_errors(), giving_up_when(should_give_up):
            yield

    def record(self) -> None:
        """Leave word in the run folder of what has stopped the job."""
        if self.reason and self._ranks.is_rank_zero:
            record_ending(self._folder, "stopped", self.reason)

    def remove_stop_file(self) -> None:
        """Delete the stop file once it has been obeyed, so that it does not stop the next job too."""
        if self.reason and self._ranks.is_rank_zero:
            for path in self._files:
                with suppress(OSError):
                    path.unlink()
