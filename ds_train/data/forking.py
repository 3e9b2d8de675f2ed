"""Fork loader workers, fork again if one is born stuck, and notice when one dies.

A plain DataLoader fails in two ways. Under Python 3.11, a child forked just as a collective ends can inherit
an interpreter lock that gloo's thread holds, and wait for it for ever. Spawning would avoid that, but every
task would have to be picklable. And DataLoader raises a worker's death wherever the rank happens to be, even
in the middle of an update, after which nothing can be saved.
"""

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

from data_tools.errors import UserError

# Seconds that each try may take. A machine may also just be slow.
PATIENCE = (5.0, 20.0, 120.0)
# The names of two settings of the C library's allocator.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Have this process reuse the memory that it frees, up to 1 GiB, and not hand it back to the system.

    A worker frees all that it has after each batch, and getting those pages again takes a tenth of its time.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


class _Worker(ForkProcess):
    """A forked process that must report that it has started, or else is killed and forked again."""

    pipe: Connection

    @staticmethod
    def _Popen(process: Any) -> Any:
        for seconds in PATIENCE:
            parent_end, process.pipe = Pipe()
            with parent_end, process.pipe:
                child = ForkProcess._Popen(process)
                if parent_end.poll(seconds):
                    parent_end.send(parent_end.recv())
                    return child
            child.kill()
            child.wait()
            child.close()
        raise OSError(f"a loader worker did not start in {len(PATIENCE)} tries; data.workers=0 needs none")

    def run(self) -> None:
        """Report to the parent, and work only once it answers, so that an abandoned worker holds no locks."""
        with self.pipe:
            self.pipe.send("started")
            self.pipe.recv()
        keep_freed_memory()
        super().run()


class WorkerDied(UserError, RuntimeError):
    """A loader worker has died. This is a RuntimeError like torch's, so a lack of memory gets its advice."""


class Workers(ForkContext):
    """The multiprocessing context of one DataLoader, which keeps an eye on the workers that it starts."""

    def __init__(self) -> None:
        self._started: list[_Worker] = []

    def Process(self, **options: Any) -> _Worker:  # type: ignore[override]
        """Make a worker process. DataLoader calls this."""
        self._started.append(_Worker(**options))
        return self._started[-1]

    def check(self, *_signal: object) -> None:
        """Raise WorkerDied if a worker has died. This also serves as a signal handler."""
        for worker in self._started:
            status = worker.exitcode
            if status:
                cause = f"signal: {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
                raise WorkerDied(f"DataLoader worker {worker.pid} died with {cause}")

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Raise in this block if a worker dies, even with half of a batch sent."""
        with keeping_child_handler(self.check):
            self.check()
            yield


@contextmanager
def keeping_child_handler(temporary_handler: Callable[..., None] | None = None) -> Iterator[None]:
    """Put the SIGCHLD handler back after this block.

    DataLoader installs one that raises wherever the rank happens to be, as in the middle of an update.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    original_handler = signal.getsignal(signal.SIGCHLD)
    try:
        if temporary_handler:
            signal.signal(signal.SIGCHLD, temporary_handler)
        yield
    finally:
        signal.signal(signal.SIGCHLD, original_handler or signal.SIG_DFL)
