"""Show how far a download, a check or the loading of weights has come: a bar, or lines in a log."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from data_tools.secrets import hide
from ds_train.util.units import bytes_text

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger(__name__)

# Work that takes less than this shows nothing.
QUIET_SECONDS = 1.0
_SECONDS_PER_LINE = 10.0
_SECONDS_PER_REDRAW = 0.2


class ByteCounter:
    """Shows how many of `total` bytes are done, in a process whose messages are shown, such as rank 0.

    Args:
        label: What is happening, such as "checking runs/a/checkpoints/step-00000100".
    """

    def __init__(self, label: str, total: int) -> None:
        self._label = hide(label)
        self._total = total
        self._done = 0
        self._due: float | None = None
        self._lock = threading.Lock()
        self._bar: Progress | None = None

    def add(self, size: int) -> None:
        """Count this many bytes as done. Any thread may call it."""
        with self._lock:
            self._done = min(self._total, self._done + size)
            self._due = self._due or time.monotonic() + QUIET_SECONDS
            if time.monotonic() >= self._due and log.isEnabledFor(logging.INFO):
                self._show()

    def _show(self) -> None:
        # Most commands never get here, and ds-ckpt would take longer to start.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        text = f"{self._label}: {bytes_text(self._done)} of {bytes_text(self._total)}"
        console = Console(stderr=True)
        if not self._bar and not console.is_terminal:
            log.info("%s", text)
            self._due = time.monotonic() + _SECONDS_PER_LINE
            return
        if not self._bar:
            columns = TextColumn("{task.description}", markup=False), BarColumn()
            # No refresh thread, as the process may fork.
            self._bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
            self._bar.add_task(text, total=self._total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._done, description=text, refresh=True)
        self._due = time.monotonic() + _SECONDS_PER_REDRAW

    def close(self) -> None:
        """Remove the bar, and show nothing more."""
        with self._lock:
            self._due = float("inf")
            if self._bar:
                self._bar.stop()


_counters: list[ByteCounter] = []


@contextmanager
def byte_progress(label: str, total: int) -> Iterator[None]:
    """Show what `advance` counts inside the block, with a `ByteCounter` of these arguments."""
    counter = ByteCounter(label, total)
    _counters.append(counter)
    try:
        yield
    finally:
        _counters.remove(counter)
        counter.close()


def advance(size: int) -> None:
    """Count bytes as done for the innermost `byte_progress`. Outside any, this does nothing."""
    for counter in _counters[-1:]:
        counter.add(size)
