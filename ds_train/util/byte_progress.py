"""Show how far a download, a check or the loading of weights has come: a bar, or lines in a log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from data_tools.secrets import hide
from ds_train.util.units import bytes_text

log = logging.getLogger(__name__)

# Work that takes less than this shows nothing.
QUIET_SECONDS = 1.0
_SECONDS_PER_LINE = 10.0
_SECONDS_PER_REDRAW = 0.2

_counters: list[Callable[[int], None]] = []
_lock = threading.Lock()


def advance(size: int) -> None:
    """Count this many bytes as done. Any thread may call it, and outside `byte_progress` it does nothing."""
    if _counters:
        with _lock:
            for count in _counters[-1:]:
                count(size)


@contextmanager
def byte_progress(label: str, total: int) -> Iterator[None]:
    """Show what `advance` counts inside the block, in a process whose messages are shown, such as rank 0.

    Args:
        label: What is happening, such as "checking runs/a/checkpoints/step-00000100".
        total: How many bytes this process has to get through.
    """
    if not log.isEnabledFor(logging.INFO):
        yield
        return
    console = Console(stderr=True)
    # No refresh thread, as the process may fork.
    columns = TextColumn("{task.description}", markup=False), BarColumn()
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
    task = bar.add_task(hide(label), total=total)
    due = time.monotonic() + QUIET_SECONDS
    done = 0

    def count(size: int) -> None:
        nonlocal done, due
        done = min(total, done + size)
        if time.monotonic() < due:
            return
        text = hide(f"{label}: {bytes_text(done)} of {bytes_text(total)}")
        if console.is_terminal:
            bar.start()
            bar.update(task, completed=done, description=text, refresh=True)
        else:
            log.info("%s", text)
        due = time.monotonic() + (_SECONDS_PER_REDRAW if console.is_terminal else _SECONDS_PER_LINE)

    _counters.append(count)
    try:
        yield
    finally:
        with _lock:
            _counters.remove(count)
        if console.is_terminal:
            bar.stop()
