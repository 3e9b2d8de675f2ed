"""Checkers that put off or skip the comparison of a PyTorch file's tensors with their checksums."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


def never(check: Callable[[], None]) -> None:
    """Skip a check, for files that are known to be sound."""


class BackgroundChecks:
    """Runs checks on another thread while the values are used. Call `wait` before relying on them."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checks")
        self._checks: list[Future[None]] = []

    def __call__(self, check: Callable[[], None]) -> None:
        self._checks.append(self._thread.submit(check))

    def wait(self) -> None:
        """Wait for every check, and raise the error of the first that failed."""
        for check in self._checks:
            check.result()
