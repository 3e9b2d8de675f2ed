"""The rank processes of one machine, for one try at a job."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from ds_train.distributed import notes, signals
from ds_train.distributed.outcome import Evidence, Outcome, overall

_POLL_SECONDS = 0.05
# The time for the other ranks' watchdogs to report where a killed rank was.
REPORT_SECONDS = 10.0
# The time for the other ranks to exit once one has finished.
_EXIT_SECONDS = 120.0
# A watchdog, which can show a frozen rank's stack, gets this long to report it first.
_FROZEN_GRACE_SECONDS = 15.0
_OUT_OF_MEMORY_HINT = (
    ". If nobody sent it, host memory ran out: ask for more, lower data.workers, "
    "or set checkpoint.background=false"
)


class _Rank:
    """One rank's process, and its note."""

    def __init__(self, number: int, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.number = number
        self.note_file = notes.new_file()
        self.process = subprocess.Popen(
            command, env={**environment, notes.DESCRIPTOR: str(self.note_file)}, pass_fds=[self.note_file]
        )
        self._note = notes.Note()
        self._silent_seconds = 0.0
        self.is_frozen = False

    def look(self, seconds: float, usual_limit: float) -> None:
        """Read the note, `seconds` after the last look, and set `is_frozen` if it has long been the same."""
        note = notes.read(self.note_file) or self._note
        self._silent_seconds = self._silent_seconds + seconds if note == self._note else 0.0
        self._note = note
        if self._silent_seconds < _FROZEN_GRACE_SECONDS or self.process.poll() is not None:
            return
        limit = note.get("limit") or usual_limit
        # An evaluation may hold the interpreter for long, but a suspended process is doing no such work.
        if psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED:
            limit = min(limit, usual_limit)
        self.is_frozen = self._silent_seconds > limit + _FROZEN_GRACE_SECONDS

    def outcome(self) -> Outcome:
        """Say how this rank has ended. One that is still running counts as sound."""
        status = self.process.poll()
        note = notes.read(self.note_file)
        step = note.get("step")
        who = f"error: rank {self.number} on {socket.gethostname()}"
        if status and status < 0:
            hint = _OUT_OF_MEMORY_HINT if status == -signal.SIGKILL else ""
            cause = f"{who} was ended by a signal: {signal.strsignal(-status)}{hint}"
            evidence = Evidence.ABORTED if status == -signal.SIGABRT else Evidence.KILLED_OR_FROZEN
            return Outcome(signals.RANK_LOST, evidence, cause, step)
        if self.is_frozen:
            cause = f"{who} is frozen: it is suspended, or stuck in a call that lets no other thread run"
            return Outcome(signals.RANK_LOST, Evidence.KILLED_OR_FROZEN, cause, step)
        if "report" in note:
            reported_status, cause = note["report"]
            return Outcome(reported_status, Evidence.REPORT, cause, step)
        evidence = Evidence.EXIT_STATUS if status else Evidence.NONE
        return Outcome(status or 0, evidence, step=step, is_stopping=status == signals.STOPPED)


class LocalRanks:
    """Starts this machine's ranks, and ends them all at `close`.

    Args:
        command: Each rank's command line.
        numbers: Their global ranks.
        environment: Their environment, apart from RANK and LOCAL_RANK.
        hang_seconds: How long a rank may be suspended, or be silent while the job has no other limit.
    """

    def __init__(
        self, command: Sequence[str], numbers: range, environment: Mapping[str, str], hang_seconds: float
    ) -> None:
        self._hang_seconds = hang_seconds
        # The ranks inherit the mask, so no signal can reach one before it is ready.
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
        try:
            self._ranks = [
                _Rank(number, command, {**environment, "RANK": str(number), "LOCAL_RANK": str(local_rank)})
                for local_rank, number in enumerate(numbers)
            ]
        finally:
            signals.unblock()

    def wait(self, grace_given: Callable[[], float | None] = lambda: None) -> Outcome:
        """Pass stop signals on until the try is over, and return how it ended on this machine.

        Args:
            grace_given: Returns None until the try is over on another node, and then the seconds that the
                ranks get to end by themselves.
        """
        passed_on = 0
        looked_at = time.monotonic()
        while self._is_working() and grace_given() is None:
            signals.leave_if_interrupted_twice()
            for number in signals.received[passed_on:]:
                passed_on += 1
                if number == signal.SIGINT:
                    print("saving before exit; press Ctrl-C again to leave at once", file=sys.stderr)
                for rank in self._ranks:
                    rank.process.send_signal(number)
            time.sleep(_POLL_SECONDS)
            seconds = min(1.0, time.monotonic() - looked_at)  # After more, the whole job was suspended.
            looked_at = time.monotonic()
            for rank in self._ranks:
                rank.look(seconds, self._hang_seconds)

        first = self._outcome()
        if first.evidence in (Evidence.ABORTED, Evidence.KILLED_OR_FROZEN):
            print(first.cause, file=sys.stderr)
            self._wait_for_all(REPORT_SECONDS)
        elif not first.is_failure:
            self._wait_for_all(_EXIT_SECONDS, unless=lambda: grace_given() is not None)
            self._wait_for_all(grace_given() or 0.0)
        return overall([first, self._outcome()])

    def _outcome(self) -> Outcome:
        own = Outcome(is_stopping=bool(signals.received))
        return overall([own, *(rank.outcome() for rank in self._ranks)])

    def _is_working(self) -> bool:
        """Whether all ranks run, or rank 0 is still writing the results after others have finished well."""
        if any(rank.is_frozen for rank in self._ranks):
            return False
        statuses = [rank.process.poll() for rank in self._ranks]
        if self._ranks[0].number == 0 and statuses[0] is None:
            return set(statuses) <= {None, 0, signals.STOPPED}
        return set(statuses) == {None}

    def _wait_for_all(self, seconds: float, unless: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not unless():
            if all(rank.is_frozen or rank.process.poll() is not None for rank in self._ranks):
                return
            signals.leave_if_interrupted_twice()
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """Kill what is left of the ranks, and wait until they have let go of their GPUs and their port."""
        signals.kill_children()
        for rank in self._ranks:
            with suppress(subprocess.TimeoutExpired):
                rank.process.wait(REPORT_SECONDS)
            os.close(rank.note_file)
