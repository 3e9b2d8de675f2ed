"""Log the rows that a dataset leaves out, and hold the bad ones to the `--skip-bad` limit."""

import json
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import IO

from data_tools.errors import UserError
from data_tools.shards.record import BAD_ROW, Skip


@dataclass
class Budget:
    """How many bad rows a command may leave out, and how many it has."""

    limit: int
    spent: int = 0

    def spend(self, detail: str) -> None:
        """Count one bad row, and raise if that is one too many."""
        self.spent += 1
        if self.spent > self.limit:
            raise self.error(detail)

    def error(self, detail: str) -> UserError:
        """Make the error for the bad row that exceeds the limit."""
        if self.limit:
            return UserError(f"{detail}\nThat is more bad rows than --skip-bad {self.limit} allows.")
        return UserError(f"{detail}\nPass --skip-bad N to leave out up to N such rows.")


class SkipLog:
    """The rows left out of one dataset, with a count and a first example for each cause."""

    def __init__(self, budget: Budget) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self._budget = budget
        self._lines = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115

    def add(self, skip: Skip) -> None:
        """Log a row. Only a bad row counts against the budget."""
        if skip.cause == BAD_ROW:
            self._budget.spend(skip.detail)
        self.counts[skip.cause] += 1
        self.examples.setdefault(skip.cause, skip.detail)
        self._lines.write(json.dumps(skip._asdict()).encode() + b"\n")

    def save(self, file: IO[bytes]) -> None:
        """Copy the log to `file` as JSON Lines, and close it."""
        with self._lines:
            self._lines.seek(0)
            shutil.copyfileobj(self._lines, file)
