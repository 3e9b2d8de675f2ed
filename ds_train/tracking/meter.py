"""Measure where a rank's time and memory go, without ever waiting for the device."""

import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

Item = TypeVar("Item")


class Reading(NamedTuple):
    """One rank's timings since the last reading, and its peak memory so far."""

    # Seconds spent waiting for batches.
    data_wait: float
    # Seconds in forward passes. The backward pass is left out: in it, ranks wait for each other.
    forward: float
    peak_bytes: float
    # Filled in when the ranks' readings are brought together.
    rank: float = 0


class Meter:
    """Times one rank's waits for data and its forward passes."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._data_wait = self._forward = 0.0
        self._events: deque[tuple[Any, Any]] = deque()

    def waiting_for(self, batches: Iterable[Item]) -> Iterator[Item]:
        """Yield the batches, and count the time that each takes to arrive."""
        start = time.perf_counter()
        for batch in batches:
            self._data_wait += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Count this block as a forward pass. On a GPU it is timed with CUDA events."""
        if self._on_gpu:
            first = _record_event()
            yield
            self._events.append((first, _record_event()))
        else:
            start = time.perf_counter()
            yield
            self._forward += time.perf_counter() - start

    def read(self) -> Reading:
        """Return a reading and start the next, which also gets any forward pass that the GPU has yet to
        finish.
        """
        while self._events and self._events[0][1].query():
            first, last = self._events.popleft()
            self._forward += first.elapsed_time(last) / 1000
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else peak_host_bytes()
        reading = Reading(self._data_wait, self._forward, peak)
        self._data_wait = self._forward = 0.0
        return reading


def peak_host_bytes() -> int:
    """Return this process's peak resident memory. getrusage would include the peak of its launcher."""
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(match[1]) if match else psutil.Process().memory_info().rss


def _record_event() -> Any:
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
