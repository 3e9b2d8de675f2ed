"""Signals that ask a job to stop, its exit statuses, and processes that leave nothing behind."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
FAILED = 1
RANK_LOST = os.EX_SOFTWARE  # 70
STOPPED = os.EX_TEMPFAIL  # 75
_PR_SET_PDEATHSIG = 1

# The stop signals that have arrived since `catch`.
received: list[int] = []
# Functions that `leave` first calls with the exit status.
before_leaving: list[Callable[[int], None]] = []


def catch() -> None:
    """Note stop signals in `received` from now on, instead of dying of them."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda caught, _: received.append(caught))
    unblock()


def unblock() -> None:
    """Let stop signals through. The supervisor starts each rank with them blocked, until it is ready."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def leave_if_interrupted_twice() -> None:
    """Exit at once after a second Ctrl-C."""
    if received.count(signal.SIGINT) > 1:
        print("interrupted twice; steps since the last checkpoint are lost", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, even if it is hung by then."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(FAILED)


def follow_rank(rank_pid: int, _worker: int) -> None:
    """Make a loader worker die with its rank, but outlive a signal to the whole job so that the rank can
    save.
    """
    die_with(rank_pid)
    handler = signal.getsignal(signal.SIGTERM)
    if callable(handler):
        signal.signal(signal.SIGTERM, handler)  # torch has put its own in place of the inherited one.


def kill_children() -> None:
    """Kill every process that descends from this one."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def leave(status: int) -> NoReturn:
    """Exit from any thread, without the clean-up that would wait for lost ranks."""
    try:
        for function in list(before_leaving):
            function(status)
        kill_children()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


@contextmanager
def time_limit(seconds: float, give_up: Callable[[], None]) -> Iterator[None]:
    """Call `give_up` on another thread if the block takes too long. A blocked collective waits for ever."""
    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
