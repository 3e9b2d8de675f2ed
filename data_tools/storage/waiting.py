"""Wait for remote storage in a way that can be broken off, as by a stop signal during an outage."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.pool import AsyncResult
from typing import TypeVar

Result = TypeVar("Result")

POLL_SECONDS = 0.1

_give_up: ContextVar[Callable[[], bool] | None] = ContextVar("give_up", default=None)


class GaveUp(Exception):
    """A wait for storage was broken off on request. Nothing is wrong with the data."""


@contextmanager
def giving_up_when(give_up: Callable[[], bool]) -> Iterator[None]:
    """Let `give_up` break off every wait for remote storage that this thread makes inside the block.

    Args:
        give_up: Asked ten times a second during a wait. Once it returns True, the wait raises GaveUp.
    """
    token = _give_up.set(give_up)
    try:
        yield
    finally:
        _give_up.reset(token)


def check() -> None:
    """Raise GaveUp if this thread has been asked to stop waiting."""
    give_up = _give_up.get()
    if give_up and give_up():
        raise GaveUp


def sleep(seconds: float) -> None:
    """Sleep, unless asked to give up."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        check()
        time.sleep(min(POLL_SECONDS, seconds))


def result_of(request: "AsyncResult[Result]") -> Result:
    """Wait for a request on a pool's thread, unless asked to give up, and raise whatever it raised."""
    while not request.ready():
        request.wait(POLL_SECONDS)
        if not request.ready():
            check()
    return request.get()


def wait_for(request: Callable[[], Result]) -> Result:
    """Make a request that may hang, and return its result.

    If this thread is asked to give up, the request is left behind on a thread of its own.
    """
    if _give_up.get() is None or threading.current_thread().daemon:  # A daemon thread holds nobody up.
        return request()
    outcome: Future[Result] = Future()
    threading.Thread(target=_settle, args=(outcome, request), daemon=True).start()
    while not wait([outcome], POLL_SECONDS).done:
        check()
    return outcome.result()


def _settle(outcome: Future[Result], request: Callable[[], Result]) -> None:
    """Make a request, and put its result or its exception into `outcome`."""
    try:
        outcome.set_result(request())
    except BaseException as error:
        outcome.set_exception(error)
