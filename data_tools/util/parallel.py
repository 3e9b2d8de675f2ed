"""Map a function over jobs in parallel and in order, with workers that never outlive their parent."""

import mmap
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import TypeVar

from data_tools.errors import UserError
from data_tools.util import progress

Job = TypeVar("Job")
Result = TypeVar("Result")

_POLL_SECONDS = 0.1
# In a worker, a byte shared with its parent, which sets it once it wants no more results.
_given_up: mmap.mmap | bytes = bytes(1)


def available_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    work: Callable[[Job], Result], jobs: Iterable[Job], workers: int
) -> Generator[Result, None, None]:
    """Yield `work(job)` for each job, in order, from forked worker processes.

    Only about two jobs per worker are taken ahead, so `jobs` may be larger than memory. With one worker,
    everything runs in this process. Closing the generator stops the workers at their next `tick`.
    """
    if workers <= 1:
        yield from map(work, jobs)
        return
    given_up = mmap.mmap(-1, 1)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent, (given_up,))
    try:
        yield from _in_order(pool, work, jobs, workers)
    except BrokenExecutor:
        raise UserError("a worker was killed, perhaps for lack of memory; try fewer --workers") from None
    except BaseException:
        given_up[0] = 1
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def threaded_map(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int
) -> Generator[Result, None, None]:
    """Yield `work(job)` for each job, in order, like `ordered_map` but from threads."""
    if threads <= 1:
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from _in_order(pool, work, jobs, threads)


def tick(count: int = 1) -> None:
    """Report progress from inside a long job, and stop the job if its result is no longer wanted."""
    if _given_up[0]:
        raise InterruptedError
    progress.advance(count)


def _in_order(
    pool: Executor, work: Callable[[Job], Result], jobs: Iterable[Job], workers: int
) -> Generator[Result, None, None]:
    """Submit jobs a few at a time, and yield their results in order."""
    pending: deque[Future[Result]] = deque()

    def oldest() -> Result:
        """Wait for the oldest job's result, and keep the progress display fresh meanwhile."""
        while not wait([pending[0]], _POLL_SECONDS).done:
            progress.show()
        return pending.popleft().result()

    for job in jobs:
        pending.append(pool.submit(work, job))
        if len(pending) > 2 * workers:
            yield oldest()
    while pending:
        yield oldest()


def _follow_parent(given_up: mmap.mmap) -> None:
    """Set up a worker: leave Ctrl-C to the parent, and exit as soon as the parent does."""
    global _given_up
    _given_up = given_up
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Wait for the parent process to end, and then end this one."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
    os._exit(1)
