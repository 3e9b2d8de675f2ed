"""Leave word in a run's folder of why its last job ended, for `ds-train status`."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypedDict

from data_tools.secrets import hide
from ds_train.util.presence import Presence, this_process

ENDING = ".ending.json"

# With "restarting", the job has failed and its supervisor is about to start it again.
EndState = Literal["stopped", "failed", "restarting"]


class Ending(TypedDict):
    """How a job ended, and which process said so at what time."""

    state: EndState
    cause: str
    process: Presence
    written: float


def record_ending(run: Path, state: EndState, cause: str) -> None:
    """Record why the job ended, in place of any earlier record. A full or missing disk is no error.

    Args:
        run: The run folder.
        cause: A few words, or a whole report with its stacks.
    """
    ending = Ending(state=state, cause=hide(cause), process=this_process(), written=time.time())
    scratch = run / f"{ENDING}.{ending['process']['host']}-{os.getpid()}"  # Several may write at once.
    with suppress(OSError):
        try:
            scratch.write_text(json.dumps(ending))
            scratch.replace(run / ENDING)
        finally:
            scratch.unlink(missing_ok=True)


def read_ending(run: Path) -> Ending | None:
    """Return the record of the last job's end, or None if that job left none."""
    try:
        return json.loads((run / ENDING).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def forget_ending(run: Path) -> None:
    """Remove the record, as a new job starts."""
    (run / ENDING).unlink(missing_ok=True)
