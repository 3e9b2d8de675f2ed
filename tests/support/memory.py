"""How much memory Python needs for a piece of work."""

import tracemalloc
from concurrent.futures import ProcessPoolExecutor

from tests.support.ranks import FORKS


def peak_bytes(work, *arguments):
    """In a process of its own, because tracemalloc also counts the threads that other tests leave behind."""
    with ProcessPoolExecutor(1, FORKS) as pool:
        return pool.submit(_traced, work, arguments).result()


def _traced(work, arguments):
    peaks = []
    for _ in range(2):  # The first imports modules and fills caches.
        tracemalloc.start()
        work(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return min(peaks)
