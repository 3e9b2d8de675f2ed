"""Keep a second job out of a run folder that is in use.

flock is missing or local to a node on many cluster file systems, so the lock is a lease. Each job creates the
next numbered file in `.lock/` and keeps rewriting it. The highest number owns the folder.
"""

import json
import logging
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.util.files import naming
from ds_train.checkpoint.header import LOCK_FOLDER
from ds_train.distributed import signals
from ds_train.util.presence import is_alive, this_process

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_BEAT_SECONDS = 0.5
# The file keeps one size, so that it can be rewritten on a full disk.
_FILE_BYTES = 512


class RunLock:
    """The lock on a run folder, held from its creation until `close`.

    Args:
        run: The run folder.
        lease: After how many seconds without a sign of life another machine's job counts as gone.

    Attributes:
        number: This job's number, which is higher than that of any before it.

    Raises:
        UserError: A live job has the lock.
    """

    def __init__(self, run: Path, lease: float = LEASE_SECONDS) -> None:
        self._run = run
        self._folder = run / LOCK_FOLDER
        self._lease = lease
        self._folder.mkdir(parents=True, exist_ok=True)
        self._process = this_process()
        self._released = threading.Event()
        self.number = 0
        while not self.number or self._newest() != self.number:
            self._try_to_take()
        for number in self._numbers():
            if number < self.number:
                self._file(number).unlink(missing_ok=True)
        self._thread = threading.Thread(target=self._renew, name="run-lock", daemon=True)
        self._thread.start()

    def _try_to_take(self) -> None:
        """Wait for the newest job to end, and try to create the next numbered file."""
        previous = self._newest()
        if previous:
            self._wait_for(previous)
        with suppress(FileExistsError):  # Another job was quicker, and is now the one to look at.
            self._write(previous + 1, "x", "running")
            self.number = previous + 1

    def _wait_for(self, number: int) -> None:
        """Wait until the job with this number is gone, or raise UserError if it is running.

        Clocks differ between machines, so this only looks at whether the job's file changes.
        """
        seen = self._read(number)
        changed_at = time.monotonic()
        has_logged = False
        while (holder := self._read(number)) is not None and holder.get("state") != "released":
            alive = is_alive(holder["process"]) if holder else None
            if alive is False or (not alive and time.monotonic() - changed_at > self._lease):
                return
            if holder.get("state") == "running" and (alive or holder != seen):
                who = "process {pid} on {host}".format(**holder["process"])
                raise UserError(f"{self._run}: is in use by {who}; stop that job, or choose another run.dir")
            if holder != seen:
                seen = holder
                changed_at = time.monotonic()
            if not has_logged:
                log.info("%s: waiting to see the job before this one end", self._run)
                has_logged = True
            time.sleep(_BEAT_SECONDS / 2)

    def _renew(self) -> None:
        """Keep rewriting this job's file, and end the process if another job has taken the run over."""
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                if self._newest() > self.number:
                    log.error("error: %s: another job took it over while this one was frozen", self._run)
                    signals.leave(signals.FAILED)
                # A restart waits for a job that is saving on its way out.
                self._write(self.number, "r+", "stopping" if signals.received else "running")

    def close(self) -> None:
        """Release the lock."""
        self._released.set()
        self._thread.join()
        with suppress(OSError):
            self._write(self.number, "r+", "released")

    def _file(self, number: int) -> Path:
        return self._folder / str(number)

    def _numbers(self) -> list[int]:
        return [int(path.name) for path in self._folder.iterdir() if path.name.isdecimal()]

    def _newest(self) -> int:
        return max(self._numbers(), default=0)

    def _write(self, number: int, mode: str, state: str) -> None:
        content = json.dumps({"state": state, "beat": time.time(), "process": self._process})
        with naming(self._file(number)), self._file(number).open(mode) as file:
            file.write(content.ljust(_FILE_BYTES))

    def _read(self, number: int) -> dict[str, Any] | None:
        """Read a job's file. The result is None if the file is gone, and empty if it is half written."""
        try:
            return json.loads(self._file(number).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            return {}
