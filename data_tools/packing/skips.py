"""What a dataset leaves out, and the user's budget for faults."""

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
    limit: int
    spent: int = 0

    def spend(self, detail: str) -> None:
        self.spent += 1
        if self.spent > self.limit:
            raise self.error(detail)

    def error(self, detail: str) -> UserError:
        if self.limit:
            return UserError(f"{detail}\nThat is more bad rows than --skip-bad {self.limit} allows.")
        return UserError(f"{detail}\nPass --skip-bad N to leave out up to N such rows.")


class SkipLog:
    def __init__(self, budget: Budget) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self._budget, self._lines = budget, tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115

    def add(self, skip: Skip) -> None:
        if skip.cause == BAD_ROW:
            self._budget.spend(skip.detail)
        self.counts[skip.cause] += 1
        self.examples.setdefault(skip.cause, skip.detail)
        self._lines.write(json.dumps(skip._asdict()).encode() + b"\n")

    def save(self, file: IO[bytes]) -> None:
        with self._lines:
            self._lines.seek(0)
            shutil.copyfileobj(self._lines, file)
