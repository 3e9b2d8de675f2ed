"""Hold a hidden folder for a command's unfinished work, locked against any other command."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from data_tools.errors import UserError

LOCK = "lock"
# The workers of a killed command hold the lock for a moment longer.
_LOCK_SECONDS = 2.0


@contextmanager
def holding(work: Path, output: Path, is_worth_keeping: Callable[[], bool]) -> Iterator[None]:
    """Create and lock `work`, and remove it at the end.

    Args:
        work: The folder. A killed command may have left it.
        output: What the command writes, for the message to a second one.
        is_worth_keeping: Asked at the end. If true, the folder stays for the next try.
    """
    created = [folder for folder in work.parents if not folder.exists()]
    lock = _wait_for_lock(work, output)
    try:
        yield
    finally:
        with lock:
            if not is_worth_keeping():
                shutil.rmtree(work, ignore_errors=True)
        # Empty folders only: NFS keeps the work folder until its lock is closed.
        for folder in (work, *created):
            with suppress(OSError):
                folder.rmdir()


def _wait_for_lock(work: Path, output: Path) -> IO[str]:
    """Create `work` and return its locked lock file, or raise UserError if another command has it."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        work.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # Its last holder is removing the folder.
            file = (work / LOCK).open("a")
            if _try_lock(file) and os.fstat(file.fileno()).st_nlink:
                return file
            file.close()
        if time.monotonic() > deadline:
            raise UserError(f"{output}: another command is writing this")
        time.sleep(0.02)


def _try_lock(file: IO[str]) -> bool:
    """Try to lock a file, and return False only if another process holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some cluster file systems have no locks at all.
        return not isinstance(error, BlockingIOError)
    return True
