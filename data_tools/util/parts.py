"""Split a command's shards over the tasks of a Slurm array, or over any set of machines."""

import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from data_tools.errors import UserError
from data_tools.util.work_folder import LOCK


class Part(NamedTuple):
    """One of `parts` shares of a command's work, counted from 0."""

    number: int
    parts: int

    @classmethod
    def parse(cls, text: str) -> "Part":
        """Parse the `K/N` of `--part`."""
        found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
        if not found or int(found[1]) >= int(found[2]):
            raise UserError(f"--part {text}: expected K/N with K from 0 to N-1, such as 0/100")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.parts}"

    def has(self, job: int) -> bool:
        """Return whether this part does the job with this number."""
        return job % self.parts == self.number


WHOLE = Part(0, 1)


@contextmanager
def sharing(work: Path, output: Path) -> Iterator[None]:
    """Create the work folder of `output`, and lock it against any command but another part."""
    work.mkdir(parents=True, exist_ok=True)
    with (work / LOCK).open("a+") as lock:
        with suppress(OSError):  # Some cluster file systems have no locks at all.
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"{output}: another command is writing this") from None
        yield
