"""Show one progress bar, which forked workers count towards through shared memory."""

import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

# How often progress is shown on a terminal, and in a log file.
_TERMINAL_SECONDS = 0.1
_LOG_SECONDS = 30.0

# Each process adds to the counter that its id picks, so none needs a lock. A rare clash loses only a count.
_counts = memoryview(mmap.mmap(-1, 8 * 512)).cast("q")
_displays: list[Callable[[], None]] = []
os.register_at_fork(after_in_child=_displays.clear)


def advance(count: int = 1) -> None:
    """Count `count` more units of work as done. Any forked process may call this."""
    _counts[os.getpid() % len(_counts)] += count
    show()


def show() -> None:
    """Refresh the innermost progress display, if it is time to."""
    if _displays:
        _displays[-1]()


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[None]:
    """Show the progress that `advance` counts inside the block: a bar on a terminal, or lines in a log."""
    is_terminal = sys.stderr.isatty()
    before = sum(_counts)
    interval = _TERMINAL_SECONDS if is_terminal else _LOG_SECONDS
    due = time.monotonic() + interval

    def display() -> None:
        """Show the current count, unless it was shown too recently."""
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + interval
            show_count(sum(_counts) - before)

    with _bar(label, total) if is_terminal else nullcontext(partial(_log, label, total)) as show_count:
        _displays.append(display)
        try:
            yield
        finally:
            _displays.remove(display)


@contextmanager
def _bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar, and yield a function that sets its count."""
    from rich.console import Console  # Slow to import.
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # The bar must have no refresh thread, because workers are forked while it is showing.
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)


def _log(label: str, total: int | None, done: int) -> None:
    print(f"{label}: {done:,}" + (f" of {total:,}" if total else ""), file=sys.stderr, flush=True)
