"""A rank's signs of progress, which the watchdog reads."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ds_train.distributed import notes


class Heartbeat:
    """When this rank last made progress, and how long it may go without any."""

    def __init__(self) -> None:
        self.last = time.time()
        self._limit = math.inf
        # Ranks train in step, so the one that has passed the fewest marks is holding up the others.
        self.marks = 0

    def beat(self) -> None:
        """Note that this rank has just made progress."""
        self.last = time.time()

    def mark(self) -> None:
        """Note progress at a point that every rank passes, so that the ranks can be compared."""
        self.marks += 1
        self.beat()

    def finish_step(self, step: int) -> None:
        """Note the run's last finished step, by which the supervisor knows a failure that comes again."""
        notes.tell(step=step)

    @property
    def limit(self) -> float:
        """The seconds that may pass without a beat."""
        return self._limit

    @limit.setter
    def limit(self, seconds: float) -> None:
        if seconds != self._limit:
            notes.tell(limit=seconds if math.isfinite(seconds) else None)
        self._limit = seconds

    @property
    def deadline(self) -> float:
        """The time at which this rank counts as hung, unless it beats again."""
        return self.last + self.limit

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Set the limit for this block: the job counts as hung once no rank has had a beat for `seconds`."""
        outer = self.limit
        self.beat()
        self.limit = seconds
        try:
            yield
        finally:
            self.beat()
            self.limit = outer
