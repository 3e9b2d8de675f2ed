"""Signals that ask a job to stop, its exit statuses, and processes that leave nothing behind."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# The last two are sysexits.h's EX_SOFTWARE and EX_TEMPFAIL.
FAILED, RANK_LOST, STOPPED = 1, 70, 75
_PR_SET_PDEATHSIG = 1

received: list[int] = []


def catch() -> None:
    """From now on, a stop signal is only noted."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda caught, _: received.append(caught))
    unblock()


def unblock() -> None:
    """The supervisor holds stop signals back until a rank is ready for them."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, even if it is hung by then."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(FAILED)


def follow_rank(rank_pid: int, _worker: int) -> None:
    """For a loader worker, which must outlive a signal to the whole job, so that its rank can save."""
    die_with(rank_pid)
    if callable(handler := signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, handler)  # torch has put its own in place of the inherited one.


def kill_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def leave(status: int) -> NoReturn:
    """Exit from any thread, without the clean-up that would wait for lost ranks."""
    try:
        kill_children()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
