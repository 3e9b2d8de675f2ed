"""Show a run's progress: as a bar on a terminal or plain lines elsewhere, and in a file for `status`."""

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ds_train.run.folder import PROGRESS

_SECONDS_PER_NOTE = 2.0
_SECONDS_PER_LINE = 10.0
_SECONDS_PER_REDRAW = 0.2


class Speed:
    """Throughput over recent steps, leaving out evaluation and saving."""

    STEPS = 20

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque(maxlen=self.STEPS)
        self._last = time.perf_counter()

    def step(self, samples: int) -> None:
        """Note that a step with this many samples, over all ranks, has just ended."""
        now = time.perf_counter()
        self._recent.append((now - self._last, samples))
        self._last = now

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time in this block out of the current step's."""
        start = time.perf_counter()
        yield
        self._last += time.perf_counter() - start

    @property
    def last_seconds(self) -> float:
        return self._recent[-1][0]

    @property
    def seconds_per_step(self) -> float:
        return sum(seconds for seconds, _ in self._recent) / len(self._recent)

    @property
    def samples_per_second(self) -> float:
        return sum(samples for _, samples in self._recent) / len(self._recent) / self.seconds_per_step


def read_progress(run: Path) -> dict[str, Any]:
    """Return what the run's last job has noted: `total_steps`, and after a step, that step and its speed."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads((run / PROGRESS).read_bytes())
    return {}


class ProgressDisplay:
    """Shows the step, the loss, the speed and the time left of a run of `total` steps.

    Args:
        run: The run folder, in which they are also noted, because metrics.jsonl need not have every step.
    """

    def __init__(self, total: int, console: Console | None = None, run: Path | None = None) -> None:
        self._total = total
        self._run = run
        self._figures: dict[str, float] = {}
        self._noted_at = float("-inf")
        self._note()
        self._console = console or Console(stderr=True)
        self._shown_at = float("-inf")
        # No refresh thread: loader workers are forked while the bar is showing.
        columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[figures]}")
        self._bar = Progress(*columns, console=self._console, auto_refresh=False)
        self._task = self._bar.add_task("", total=total, figures="")

    def show(self, step: int, loss: float | None, speed: Speed) -> None:
        """Update the display, unless that was done a moment ago. `loss` is None if nothing counted."""
        self._figures = {
            "step": step,
            "seconds_per_step": speed.seconds_per_step,
            "samples_per_second": speed.samples_per_second,
        }
        if time.monotonic() - self._noted_at >= _SECONDS_PER_NOTE:
            self._noted_at = time.monotonic()
            self._note()
        wait = _SECONDS_PER_REDRAW if self._console.is_terminal else _SECONDS_PER_LINE
        if time.monotonic() - self._shown_at < wait and step < self._total:
            return
        self._shown_at = time.monotonic()
        left = timedelta(seconds=round((self._total - step) * speed.seconds_per_step))
        place = f"step {step}/{self._total}"
        shown = "nothing counted" if loss is None else f"loss {loss:.4f}"
        figures = f"{shown}  {speed.samples_per_second:.1f} samples/s  {left} left"
        if self._console.is_terminal:
            self._bar.start()
            self._bar.update(self._task, completed=step, description=place, figures=figures, refresh=True)
        else:
            print(f"{place}  {figures}", file=self._console.file, flush=True)

    def _note(self) -> None:
        """Replace the file of progress. It is not worth an error, nor a wait for the disk."""
        if self._run:
            with suppress(OSError):
                scratch = self._run / f"{PROGRESS}.partial"
                scratch.write_text(json.dumps({"total_steps": self._total, **self._figures}))
                scratch.replace(self._run / PROGRESS)

    def close(self) -> None:
        self._note()
        if self._console.is_terminal:
            self._bar.stop()
