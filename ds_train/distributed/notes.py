"""What a rank tells its supervisor: that it still runs, its step, and the report with which it ends the job.

The note is one small unnamed file that both have open, so it outlasts a rank that is killed without warning.
"""

import json
import os
import threading
import time
from typing import Any, TypedDict

# The environment variable that holds the file's descriptor.
DESCRIPTOR = "DS_TRAIN_NOTE"
_NOTE_BYTES = 4096
_REPORT_CHARACTERS = 300
_BEAT_SECONDS = 1.0


class Note(TypedDict, total=False):
    """A rank's note. A key is missing until the rank has something to say in it."""

    # Changes for as long as the rank's interpreter runs.
    beat: float
    # The seconds that the job may now go without progress, or None if nothing limits them.
    limit: float | None
    # The run's last finished step.
    step: int
    # The exit status and the first line of the report with which this rank ended the job.
    report: tuple[int, str]


_note: dict[str, Any] = {}
_files: list[int] = []
_lock = threading.Lock()
os.register_at_fork(after_in_child=_files.clear)


def start() -> None:
    """Keep this rank's note up to date from now on, if a supervisor has started it."""
    if DESCRIPTOR not in os.environ:
        return
    _files.append(int(os.environ.pop(DESCRIPTOR)))

    def beat() -> None:
        while True:
            tell(beat=time.monotonic())
            time.sleep(_BEAT_SECONDS)

    threading.Thread(target=beat, name="note", daemon=True).start()


def tell(**facts: Any) -> None:
    """Set these keys of this rank's `Note`."""
    for file in _files:
        with _lock:
            _note.update(facts)
            os.pwrite(file, json.dumps(_note).ljust(_NOTE_BYTES).encode(), 0)


def tell_report(status: int, report: str) -> None:
    """Say why this rank is about to end the job."""
    tell(report=(status, report.partition("\n")[0][:_REPORT_CHARACTERS]))


def new_file() -> int:
    """Create an empty note in memory, where a full disk cannot touch it, and return its descriptor."""
    return os.memfd_create("note")


def read(file: int) -> Note:
    """Return the note in a file. It is empty if the rank has written none, or is just writing."""
    try:
        return json.loads(os.pread(file, _NOTE_BYTES, 0))
    except ValueError:
        return Note()
