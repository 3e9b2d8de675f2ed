"""Where a rank's time and memory go. Nothing here waits for the device."""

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
    # Seconds since the last reading.
    data_wait: float
    # The backward pass is left out: in it, ranks wait for each other.
    forward: float
    peak_bytes: float


class Meter:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._data_wait = self._forward = 0.0
        self._events: deque[tuple[Any, Any]] = deque()

    def waiting_for(self, batches: Iterable[Item]) -> Iterator[Item]:
        start = time.perf_counter()
        for batch in batches:
            self._data_wait += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    @contextmanager
    def forward(self) -> Iterator[None]:
        if self._on_gpu:
            first = _recorded()
            yield
            self._events.append((first, _recorded()))
        else:
            start = time.perf_counter()
            yield
            self._forward += time.perf_counter() - start

    def read(self) -> Reading:
        """A forward pass that the GPU has yet to finish counts towards the next reading."""
        while self._events and self._events[0][1].query():
            first, last = self._events.popleft()
            self._forward += first.elapsed_time(last) / 1000
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else peak_host_bytes()
        reading = Reading(self._data_wait, self._forward, peak)
        self._data_wait = self._forward = 0.0
        return reading


def peak_host_bytes() -> int:
    """Of this process alone. getrusage would start from the peak of the one that launched it."""
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else psutil.Process().memory_info().rss


def _recorded() -> Any:
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
