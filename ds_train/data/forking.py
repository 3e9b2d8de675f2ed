"""Fork loader workers, fork again if one is born stuck, and notice when one dies.

A child inherits every lock that another thread held at that moment. The thread of a collective that has just
ended takes one of the interpreter's own, and in Python 3.11 the child then waits for that one for ever.
"""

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


class _Worker(ForkProcess):
    line: Connection

    @staticmethod
    def _Popen(process: Any) -> Any:
        for seconds in PATIENCE:
            ours, process.line = Pipe()
            with ours, process.line:
                child = ForkProcess._Popen(process)
                if ours.poll(seconds):
                    ours.send(ours.recv())
                    return child
            child.kill()
            child.wait()
            child.close()
        raise OSError(f"a loader worker did not start in {len(PATIENCE)} tries; data.workers=0 needs none")

    def run(self) -> None:
        """It waits for an answer, so that one that was given up on holds none of the loader's locks."""
        with self.line:
            self.line.send("started")
            self.line.recv()
        super().run()


class WorkerDied(UserError, RuntimeError):
    """A RuntimeError too, like torch's own, so that a lack of memory gets its advice."""


class Workers(ForkContext):
    """The multiprocessing context of one DataLoader, which keeps an eye on the workers that it starts."""

    def __init__(self) -> None:
        self._started: list[_Worker] = []

    def Process(self, **options: Any) -> _Worker:  # type: ignore[override]
        self._started.append(_Worker(**options))
        return self._started[-1]

    def check(self, *_signal: object) -> None:
        """Raise if a worker has died."""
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
def keeping_child_handler(meanwhile: Callable[..., None] | None = None) -> Iterator[None]:
    """Put the SIGCHLD handler back after this block.

    DataLoader installs one that raises wherever the rank happens to be, as in the middle of an update.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.getsignal(signal.SIGCHLD)
    try:
        if meanwhile:
            signal.signal(signal.SIGCHLD, meanwhile)
        yield
    finally:
        signal.signal(signal.SIGCHLD, usual or signal.SIG_DFL)
