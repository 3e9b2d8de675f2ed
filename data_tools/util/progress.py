"""One progress display, which forked workers count towards through shared memory."""

import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 30.0

# A counter per process, give or take a clash, so that none needs a lock.
_counts = memoryview(mmap.mmap(-1, 8 * 512)).cast("q")
_displays: list[Callable[[], None]] = []
os.register_at_fork(after_in_child=_displays.clear)


def advance(count: int = 1) -> None:
    _counts[os.getpid() % len(_counts)] += count
    show()


def show() -> None:
    if _displays:
        _displays[-1]()


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[None]:
    """A bar on a terminal, and a line now and then in a log."""
    console, before = Console(stderr=True), sum(_counts)
    interval = _TERMINAL_SECONDS if console.is_terminal else _LOG_SECONDS
    due = time.monotonic() + interval
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # No refresh thread: workers are forked while the bar is showing.
    bar = Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    task = bar.add_task(label, total=total)

    def display() -> None:
        nonlocal due
        if (now := time.monotonic()) < due:
            return
        due, done = now + interval, sum(_counts) - before
        if console.is_terminal:
            bar.update(task, completed=done, refresh=True)
        else:
            print(f"{label}: {done:,}" + (f" of {total:,}" if total else ""), file=sys.stderr, flush=True)

    _displays.append(display)
    try:
        with bar:
            yield
    finally:
        _displays.remove(display)
