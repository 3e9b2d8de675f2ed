"""How a rank shows the watchdog that it is getting somewhere."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeat:
    def __init__(self) -> None:
        self.last, self.limit = time.time(), math.inf
        # Ranks train in step, so the one that has passed the fewest marks is holding up the others.
        self.marks = 0

    def beat(self) -> None:
        self.last = time.time()

    def mark(self) -> None:
        self.marks += 1
        self.beat()

    @property
    def deadline(self) -> float:
        return self.last + self.limit

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """In this block, the job counts as hung once no rank has had a beat for this long."""
        outer = self.limit
        self.beat()
        self.limit = seconds
        try:
            yield
        finally:
            self.beat()
            self.limit = outer
