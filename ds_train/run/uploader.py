"""Upload a job's checkpoints in the background, for `checkpoint.upload`.

A thread of rank 0 notices each new checkpoint, and has a process of its own upload it: `upload_worker.py`.
In the rank itself, encrypting and sending gigabytes would compete with training for the interpreter's lock.
"""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Self

from data_tools import secrets
from data_tools.errors import UserError
from ds_train.checkpoint.saved import CHECKPOINTS, LATEST, SavedModel
from ds_train.checkpoint.store import Store
from ds_train.distributed.ranks import Ranks
from ds_train.run.folder import Run

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_RETRY_SECONDS = 30.0


class Uploader:
    """Keeps the store up to date from `start` until the `with` block ends, and then waits for the upload.

    It does nothing on the other ranks, or without `checkpoint.upload`. Trouble with the store never stops
    training. If it is slower than the saves, the checkpoints that the run has pruned meanwhile are left out.

    Attributes:
        uploaded_step: The step of the newest checkpoint that is known to be in the store.

    Raises:
        UserError: The run has reached its end, and its last checkpoint could not be uploaded.
    """

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run = run
        self._copy = run.copy if ranks.is_rank_zero else None
        self._heartbeat = ranks.heartbeat
        self._thread = threading.Thread(target=self._follow_saves, name="upload", daemon=True)
        self._is_ending = threading.Event()
        self._worker: subprocess.Popen[str] | None = None
        # What `_last_save` gave at the start, and at the last upload that succeeded.
        self._first_save: int | None = None
        self._uploaded_save: int | None = None
        self.uploaded_step: int | None = None
        self._problem: str | None = None

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        """Begin to upload, once the run folder is ready for this job."""
        if self._copy:
            self._first_save = self._last_save()
            self._worker = _start_worker()
            self._thread.start()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not (self._copy and self._worker):
            return
        try:
            if self._last_save() != self._uploaded_save:
                log.info("waiting for the last upload to %s", self._copy.url)
            self._is_ending.set()
            self._wait_for(self._thread)
            if not error and self._last_save() != self._first_save:
                self._prune()
        finally:
            self._worker.kill()
            with suppress(OSError):
                self._worker.communicate()
        if self._problem:
            message = f"the last checkpoint is in {self._run.folder}, but was not uploaded: {self._problem}"
            if not error and self._has_reached_its_end():
                raise UserError(f"{message}\nThe same command tries again.")
            log.warning("%s", message)

    def _last_save(self) -> int | None:
        """Return a number that changes with each save, or None before the first."""
        with suppress(OSError):
            return (self._run.folder / CHECKPOINTS / LATEST).stat().st_mtime_ns
        return None

    def _follow_saves(self) -> None:
        """Upload after each save, and try again after a failure, until the job ends."""
        while True:
            is_last_try = self._is_ending.is_set()
            save = self._last_save()
            # Two saves can fall within one tick of a file system's clock, so the last try is never left out.
            if save and (save != self._uploaded_save or is_last_try):
                started = time.monotonic()
                self._update()
                if not self._problem:
                    self._uploaded_save = save
                patience = self._run.recipe.data.remote.patience_seconds
                if self._problem and self._is_ending.is_set() and time.monotonic() - started > patience:
                    return  # The store has had its time.
            if is_last_try:
                return
            if self._problem:
                log.warning("the upload failed, and will be tried again: %s", self._problem)
            self._is_ending.wait(_RETRY_SECONDS if self._problem else _LOOK_SECONDS)

    def _update(self) -> None:
        """Have the worker bring the store up to date, and note what went wrong."""
        assert self._copy and self._worker
        if self._worker.poll() is not None:
            self._worker = _start_worker()
        url = self._copy.url
        request = {
            "run": str(self._run.folder),
            "url": str(secrets.restored(url.text)),  # Through a pipe, as others can read a command line.
            "options": asdict(replace(url.options, cache=None)),
            "keep": self._run.recipe.checkpoint.keep,
        }
        reply = _ask(self._worker, request)
        self._problem = reply.get("problem")
        if not self._problem and reply["step"] != self.uploaded_step:
            self.uploaded_step = reply["step"]
            log.info("step %d is in %s", reply["step"], url)

    def _wait_for(self, thread: threading.Thread) -> None:
        """Wait for a thread. The store's time limits end a wait in vain, and the watchdog does not."""
        while thread.is_alive():
            thread.join(_LOOK_SECONDS)
            self._heartbeat.beat()

    def _prune(self) -> None:
        """Prune what the last save had to leave because it was being uploaded, here and in the store."""
        store = Store(self._run.folder)
        before = self._run.checkpoints()
        store.prune(SavedModel.open(before[0]).header["state"], self._run.recipe.checkpoint.keep)
        store.clear_scratch()
        if not self._problem and self._run.checkpoints() != before:
            thread = threading.Thread(target=self._update, name="upload", daemon=True)
            thread.start()
            self._wait_for(thread)

    def _has_reached_its_end(self) -> bool:
        """Whether the job would exit with status 0, after which nobody would run it again."""
        saved = SavedModel.find(self._run.folder)
        stop_after = self._run.recipe.run.stop_after
        return saved.is_finished or bool(stop_after and saved.header["step"] >= stop_after)


def _start_worker() -> "subprocess.Popen[str]":
    """Start the process that uploads. In a session of its own, it does not get the terminal's Ctrl-C."""
    return subprocess.Popen(
        [sys.executable, "-m", "ds_train.run.upload_worker", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def _ask(worker: "subprocess.Popen[str]", request: dict[str, Any]) -> dict[str, Any]:
    """Send the worker a request, and wait for its reply."""
    assert worker.stdin and worker.stdout
    with suppress(OSError, ValueError):
        print(json.dumps(request), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())
    worker.kill()
    return {"problem": f"the process that uploads ended with status {worker.wait()}"}
