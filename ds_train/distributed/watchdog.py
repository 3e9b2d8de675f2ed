"""End a job in which a rank has died, hung or failed, with one report that says which and where."""

import faulthandler
import itertools
import json
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn, Self, TypedDict

from torch import distributed

from data_tools.errors import UserError, describe
from data_tools.secrets import hide
from ds_train.distributed import debugger, notes, signals
from ds_train.distributed.boards import FolderBoard, StoreBoard
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shared_folder import wait_until_visible
from ds_train.util.ending import record_ending
from ds_train.util.presence import Presence, is_alive, this_process

_FOLDER = ".watch"
_FAILURE = "failure"
_REPORTED_RANKS = 4
_RANK_ZERO_HEAD_START = 10.0
_COLLECTIVES = (
    "/torch/distributed/",
    "/deepspeed/comm/",
    "/distributed/roll_call.py",
    "/distributed/mailbox.py",
)
_command_numbers = itertools.count()


class _Status(TypedDict):
    """What a rank writes about itself at each tick."""

    rank: int
    process: Presence
    written: float
    deadline: float
    marks: int
    # Whether the rank is inside a collective.
    is_waiting: bool
    stack: str


# An exit status and a message.
_Report = tuple[int, str]


@contextmanager
def watching_run(run: Path, job: int, ranks: Ranks, longest: float) -> Iterator[None]:
    """Watch a training job. An error that leaves the block, a dead rank or a hang ends the process.

    Args:
        run: The run folder, in which the ranks leave their stacks.
        job: The number of this job of the run.
        longest: The longest limit, in seconds, that the rank's heartbeat will be given.
    """
    folder = run / _FOLDER / str(job)

    def prepare() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)

    ranks.on_rank_zero(prepare)
    with ranks.roll_call.sharing_errors():
        wait_until_visible(folder)
    with ranks.heartbeat.within(longest), Watchdog(FolderBoard(folder), ranks, longest, run):
        yield
    ranks.gather(None)  # Every rank has stopped writing its status.
    if ranks.is_rank_zero:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            folder.parent.rmdir()  # Unless it holds the reports of jobs that failed.


@contextmanager
def watching(ranks: Ranks, seconds: float) -> Iterator[None]:
    """End a command's ranks if one dies, or none makes progress for `seconds`."""
    if ranks.store is None:  # A process that no launcher started waits for nobody.
        yield
        return
    store = distributed.PrefixStore(f"watch/{next(_command_numbers)}", ranks.store.clone())
    with ranks.heartbeat.within(seconds), Watchdog(StoreBoard(store), ranks, seconds):
        yield


class Watchdog:
    """Watches a job from inside each rank, for the length of a `with` block.

    One thread publishes this rank's status, and another reads the other ranks'.

    Args:
        board: Where the ranks leave word for each other.
        longest: The longest limit, in seconds, that the rank's heartbeat will be given.
        run: The folder of a training job. Then an error that leaves the block is reported too, and the
            report is recorded there.
    """

    def __init__(
        self, board: FolderBoard | StoreBoard, ranks: Ranks, longest: float, run: Path | None = None
    ) -> None:
        self._board = board
        self._ranks = ranks
        self._longest = longest
        self._run = run
        # At most about 16 writes a second in all, up to 128 ranks.
        self._tick = min(8.0, max(0.5, ranks.world / 16))
        # Telling a hang takes every rank's status, so only a few ranks do it, on different machines.
        self._looks_for_hangs = ranks.rank in (0, ranks.world // 2, ranks.world - 1)
        self._process = this_process()
        self._main_thread = threading.get_ident()
        self._done = threading.Event()
        self._reporting_lock = threading.Lock()
        self._excused_until = 0.0

    def __enter__(self) -> Self:
        faulthandler.enable(sys.__stderr__ or sys.stderr)
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._publish, self._watch)]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and self._run:
            self._fail(error)
        if error is None:
            self._ranks.gather(None)  # No rank stops being watched while another still works.
        self._done.set()
        for thread in self._threads:
            thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _publish(self) -> None:
        """Write this rank's status at every tick."""
        while not self._done.is_set():
            # The last resort, which needs neither the interpreter's lock nor the file system.
            faulthandler.dump_traceback_later(
                self._longest + 60, exit=True, file=sys.__stderr__ or sys.stderr
            )
            self._board.write(f"rank-{self._ranks.rank}.json", json.dumps(self._own_status()))
            self._done.wait(self._tick)

    def _own_status(self) -> _Status:
        frames = traceback.extract_stack(sys._current_frames()[self._main_thread])
        if debugger.is_in_debugger(frames):
            self._ranks.heartbeat.beat()
        return _Status(
            rank=self._ranks.rank,
            process=self._process,
            written=time.time(),
            deadline=self._ranks.heartbeat.deadline,
            marks=self._ranks.heartbeat.marks,
            is_waiting=any(part in frame.filename for frame in frames for part in _COLLECTIVES),
            stack="".join(frames.format()).rstrip(),
        )

    def _status(self, rank: int) -> _Status | None:
        """Return a rank's latest status, or None if it cannot be read."""
        return self._own_status() if rank == self._ranks.rank else self._published(rank)

    def _published(self, rank: int) -> _Status | None:
        try:
            return json.loads(self._board.read(f"rank-{rank}.json") or "")
        except ValueError:
            return None

    def _watch(self) -> None:
        """At every tick, end the job if the next rank is dead, any has failed, or all have stalled."""
        awake = time.time()
        while not self._done.wait(self._tick):
            if time.time() - awake > 10 * self._tick:  # The job was suspended, and gets its time again.
                self._ranks.heartbeat.beat()
            awake = time.time()
            neighbour = self._status((self._ranks.rank + 1) % self._ranks.world)
            is_lost = bool(neighbour and is_alive(neighbour["process"]) is False)
            has_failed = self._board.read(_FAILURE) is not None
            if is_lost or has_failed or (self._looks_for_hangs and self._is_hung()):
                self._report_and_exit(lambda: self._find_lost() or self._find_hung())

    def _is_hung(self) -> bool:
        """Return whether every rank is past its deadline. One may wait as long as another makes progress."""
        if time.time() < max(self._ranks.heartbeat.deadline, self._excused_until):
            return False
        for status in filter(None, map(self._status, range(self._ranks.world))):
            # A rank that froze just after an evaluation has left the longer limit in its status.
            deadline = min(status["deadline"], status["written"] + self._ranks.heartbeat.limit)
            # What a rank last wrote may be a tick old.
            if time.time() < deadline + self._tick:
                self._excused_until = min(deadline, time.time() + 60)
                return False
        return True

    def _fail(self, error: Exception) -> NoReturn:
        """Report an error of this rank's, or the dead rank that caused it, and exit."""
        if isinstance(error, UserError | OSError):
            message = describe(error)
            # Most of these strike every rank, and rank 0 has the logs to close.
            time.sleep(0 if self._ranks.is_rank_zero else _RANK_ZERO_HEAD_START)
            self._report_and_exit(lambda: (signals.FAILED, message))
        trace = "".join(traceback.format_exception(error)).rstrip()
        own = signals.FAILED, f"error: rank {self._ranks.rank} on {self._process['host']} failed:\n{trace}"
        self._report_and_exit(lambda: self._find_lost() or own)  # A dead rank breaks the others' collectives.

    def _report_and_exit(self, investigate: Callable[[], _Report]) -> NoReturn:
        """Report and exit. Only the first rank here reports; the others wait, as an exit ends the job."""
        self._reporting_lock.acquire()
        if not self._board.claim(_FAILURE):
            signals.leave(self._await_report())
        status, report = investigate()
        report = hide(report)
        print(report, file=sys.stderr, flush=True)
        notes.tell_report(status, report)
        if self._run:
            record_ending(self._run, "failed", report)
        self._board.write(_FAILURE, f"{status}\n{report}\n")
        signals.leave(status)

    def _await_report(self) -> int:
        """Wait for another rank's report, and return the exit status in it."""
        for _ in range(round((10 + 4 * self._tick) / 0.25)):
            with suppress(ValueError):
                return int((self._board.read(_FAILURE) or "").partition("\n")[0])
            if self._board.is_gone:  # Rank 0 has left, and taken the report with it.
                return signals.RANK_LOST
            time.sleep(0.25)
        return signals.FAILED

    def _statuses(self) -> list[_Status]:
        return [status for rank in range(self._ranks.world) if (status := self._status(rank))]

    def _find_lost(self) -> _Report | None:
        """Report the ranks that are dead, or have stopped writing their status as on a frozen machine."""
        before = {status["rank"]: status["written"] for status in self._statuses()}
        time.sleep(3 * self._tick if self._ranks.world > 1 else 0)
        statuses = self._statuses()
        dead = [status for status in statuses if is_alive(status["process"]) is False]
        if dead:
            return self._report(dead, "died; it was last seen at")
        silent = [status for status in statuses if status["written"] == before.get(status["rank"])]
        # If all the others seem silent, as on a full disk, the files prove nothing.
        own = self._published(self._ranks.rank)
        if silent and own and own["written"] > before[self._ranks.rank]:
            return self._report(silent, "stopped responding; it was last seen at")
        return None

    def _find_hung(self) -> _Report:
        """Report the ranks that hold up the others: those furthest behind and not in a collective."""
        statuses = self._statuses()
        working = [status for status in statuses if not status["is_waiting"]] or statuses
        fewest = min(status["marks"] for status in working)
        behind = [status for status in working if status["marks"] == fewest]
        return self._report(
            behind, f"hung: the job made no progress for {self._ranks.heartbeat.limit:g} s. It is at"
        )

    def _report(self, statuses: list[_Status], what: str) -> _Report:
        """Say `what` happened to these ranks, with the stacks of the first few."""
        lines = [
            f"error: rank {status['rank']} on {status['process']['host']} {what}:\n{status['stack']}"
            for status in statuses[:_REPORTED_RANKS]
        ]
        if len(statuses) > _REPORTED_RANKS:
            lines.append(f"The same goes for {len(statuses) - _REPORTED_RANKS} more ranks.")
        return signals.RANK_LOST, "\n".join([*lines, self._board.where]).rstrip()
