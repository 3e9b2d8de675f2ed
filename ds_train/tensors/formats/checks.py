"""When a file's tensors are compared with their checksums. A reader hands each comparison to one of these."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

Check = Callable[[], None]
Checker = Callable[[Check], object]


def at_once(check: Check) -> None:
    check()


def never(check: Check) -> None:
    """For files that are known to be sound."""


class Meanwhile:
    """On another core, while the values are used. Call `wait` before anything relies on them."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checks")
        self._checks: list[Future[None]] = []

    def __call__(self, check: Check) -> None:
        self._checks.append(self._thread.submit(check))

    def wait(self) -> None:
        for check in self._checks:
            check.result()
