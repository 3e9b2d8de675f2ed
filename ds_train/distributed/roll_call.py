"""Turn an error on one rank into the same error on every rank, so that together they can still save.

A rank that raises never reaches the next collective, in which the others would wait for ever. So collectives
that follow work which may fail start with a roll call, and a rank that has failed answers it with its error.

A roll call goes through the key-value store at which the ranks met. It never waits for the device, and a
rank can give up on it. Each rank adds a checksum of its answer to one counter, and reads one verdict, so the
answers themselves travel only if they differ.
"""

import os
import socket
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import distributed

from data_tools.errors import UserError, describe
from data_tools.storage.waiting import GaveUp

Value = TypeVar("Value")

# An answer adds one to the low bits of a counter, and its value's checksum to the high ones.
_COUNT_BITS = 16
_CHECKSUM_MASK = (1 << 31) - 1
_SAME = b"same"
_DIFFER = b"differ"
_POLL_SECONDS = 0.02
_LEAST_PATIENCE = 10.0


class Interrupted(Exception):
    """Raised on every rank, once any has broken off because the job was asked to stop."""


@dataclass(frozen=True)
class _Failure:
    """A failed rank's answer to a roll call."""

    # None if the rank only broke off.
    message: str | None


class RollCall:
    """One rank's side of the roll calls. All ranks must hold the same ones in the same order.

    Args:
        store: A connection that never times out, and that no other thread uses.
        beat: Tells the watchdog that this rank is making progress.
    """

    def __init__(
        self, rank: int = 0, world: int = 1, store: Any = None, beat: Callable[[], None] = lambda: None
    ) -> None:
        self._rank = rank
        self._world = world
        self._store = store
        self._beat = beat
        self._process = os.getpid()
        self._round = 0
        self._last_round_at = time.monotonic()
        self._patience = _LEAST_PATIENCE
        # Whether the code that runs now is inside `sharing_errors`, and no error has been shared yet.
        self.is_sharing = False
        # Whether every rank knows of the last error that left `sharing_errors`.
        self.all_know = False

    def __call__(self, value: Value) -> list[Value]:
        """Wait for all ranks, and return each one's value. Raises if any has failed.

        Args:
            value: Something small. When all ranks give one with the same `repr`, no collective is needed.
        """
        if self._world == 1:
            return [value]
        verdict = self._answer(value) or self._store.get(self._key("verdict"))
        return self._collect_answers(value, verdict)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise on all ranks what any raises in this block, and then set `all_know`.

        Several ranks raise `UserError` with the first failed rank's report, or `Interrupted`. If the others
        are caught in a collective that the failed rank has left, it raises its own error alone.
        """
        self.is_sharing = True
        self.all_know = False
        self._patience = _LEAST_PATIENCE
        try:
            yield
            self(None)
        except Exception as error:
            if self._world == 1:
                self.all_know = True
            elif self.is_sharing:
                with suppress(distributed.DistError):  # The store is gone with rank 0.
                    self._share(error)
            if isinstance(error, GaveUp):
                raise Interrupted from None
            raise
        finally:
            self.is_sharing = False

    @contextmanager
    def patient(self, seconds: float) -> Iterator[None]:
        """Let a rank that fails in this block wait so long for the others, which may be busy."""
        usual = self._patience
        self._patience = max(usual, seconds)
        yield
        self._patience = usual  # Not after an error, which is when it is needed.

    def has_another_failed(self) -> bool:
        """Whether a failed rank is waiting at the next roll call."""
        is_worker = os.getpid() != self._process  # It would share the rank's connection.
        return (
            self.is_sharing and self._world > 1 and not is_worker and self._store.check([self._key("failed")])
        )

    def _share(self, error: Exception) -> None:
        """Answer the next roll call with this error. Returns only if the others do not come."""
        is_stop = isinstance(error, GaveUp | Interrupted)
        failure = _Failure(None if is_stop else self._report(error))
        # The others have the same work to do as this rank has done since the last roll call.
        now = time.monotonic()
        deadline = now + self._patience + 2 * (now - self._last_round_at)
        self._store.set(self._key("failed"), "")
        self._answer(failure)
        while not self._store.check([self._key("verdict")]):
            if not is_stop:
                if time.monotonic() > deadline:
                    return
                self._beat()
            time.sleep(_POLL_SECONDS)
        self._collect_answers(failure, _DIFFER)

    def _report(self, error: Exception) -> str:
        """Return the text that every rank will raise: a plain message, or for a bug the whole traceback."""
        if isinstance(error, UserError | OSError):
            return describe(error).removeprefix("error: ")
        trace = "".join(traceback.format_exception(error)).rstrip()
        return f"rank {self._rank} on {socket.gethostname()} failed:\n{trace}"

    def _answer(self, value: object) -> bytes | None:
        """Add this rank's answer. The last to do so posts whether all agree, and returns that verdict."""
        checksum = zlib.crc32(value if isinstance(value, bytes) else ascii(value).encode()) & _CHECKSUM_MASK
        own = (checksum << _COUNT_BITS) + 1
        total = self._store.add(self._key("answers"), own)
        count = total % (1 << _COUNT_BITS)
        if count == 1:  # The first has time to tidy up, while the last is holding up all the others.
            for name in ("answers", "verdict"):
                self._store.delete_key(f"{self._round - 2}/{name}")
        if count < self._world:
            return None
        all_agree = total == own * self._world and not isinstance(value, _Failure)
        verdict = _SAME if all_agree else _DIFFER
        self._store.set(self._key("verdict"), verdict)
        return verdict

    def _collect_answers(self, value: Any, verdict: bytes) -> list[Any]:
        """End a round whose verdict is in. Return every rank's value, or raise the first failure."""
        self._round += 1
        self._last_round_at = time.monotonic()
        values = [value] * self._world
        if verdict == _SAME:
            return values
        distributed.all_gather_object(values, value)
        failures = [answer for answer in values if isinstance(answer, _Failure)]
        if not failures:
            return values
        self.is_sharing = False
        self.all_know = True
        messages = [failure.message for failure in failures if failure.message is not None]
        raise (UserError(messages[0]) if messages else Interrupted()) from None

    def _key(self, name: str) -> str:
        return f"{self._round}/{name}"
