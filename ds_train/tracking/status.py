"""Tell from a run's folder alone how the run is doing, for `ds-train status`."""

import json
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from data_tools.errors import UserError
from ds_train.checkpoint.header import LOCK_FOLDER, RUN_HEADER, DamagedHeader
from ds_train.checkpoint.saved import CHECKPOINTS, SavedModel, saved_checkpoints
from ds_train.run.folder import METRICS
from ds_train.run.lock import LEASE_SECONDS
from ds_train.tracking.metrics_file import read_rows
from ds_train.tracking.progress import read_progress
from ds_train.util.ending import Ending, read_ending
from ds_train.util.presence import is_alive

State = Literal["running", "stopped", "failed", "finished"]

_RECENT_LOSSES = 20
_TAIL_BYTES = 1 << 20
# How long a supervisor on another machine is believed to be starting the ranks again.
_RESTART_SECONDS = 600.0


@dataclass(frozen=True)
class RunStatus:
    """How a run is doing. What is not known is None.

    Attributes:
        cause: Why it has failed, stopped, ended early or is being restarted.
        step: The last step that was taken. After a failure, it may be ahead of the checkpoint.
        loss: The mean of the last 20 logged losses.
        seconds_left: The time that the remaining steps take at the last speed, without evaluation and saves.
        checkpoint: The path of the latest checkpoint.
    """

    run: str
    state: State
    cause: str | None
    step: int
    total_steps: int | None
    loss: float | None
    samples_per_second: float | None
    seconds_left: float | None
    checkpoint: str | None
    checkpoint_step: int | None


def run_status(run: Path) -> RunStatus:
    """Read a run's status. This changes nothing, and works from any machine that sees the folder."""
    if not ((run / RUN_HEADER).is_file() or (run / LOCK_FOLDER).is_dir()):
        raise UserError(f"{run}: is not a run folder" if run.exists() else f"{run}: no such run")
    holder = _lock_holder(run)  # First, as a job that ends meanwhile writes everything else before this.
    saved = _latest_checkpoint(run)
    header = saved.header if saved else {}
    state, cause = _state(holder, read_ending(run), saved)

    rows = list(read_rows(run / METRICS, last_bytes=_TAIL_BYTES))
    progress = read_progress(run)
    losses = _numbers(rows, "loss")[-_RECENT_LOSSES:]
    speeds = _numbers([*rows, progress], "samples_per_second")
    step = max(_numbers([*rows[-1:], progress, header], "step"), default=0)
    total_steps = progress.get("total_steps") or header.get("total_steps")
    seconds_left = None
    if state == "finished":
        seconds_left = 0.0
    elif total_steps and "seconds_per_step" in progress:
        seconds_left = (total_steps - step) * progress["seconds_per_step"]
    return RunStatus(
        run=str(run),
        state=state,
        cause=cause,
        step=step,
        total_steps=total_steps,
        loss=statistics.fmean(losses) if losses else None,
        samples_per_second=speeds[-1] if speeds else None,
        seconds_left=seconds_left,
        checkpoint=str(saved.path) if saved else None,
        checkpoint_step=header.get("step"),
    )


def _state(
    holder: dict[str, Any], ending: Ending | None, saved: SavedModel | None
) -> tuple[State, str | None]:
    """Decide on a run's state and its cause, from its lock, its last job's ending and its checkpoint."""
    if ending and ending["state"] == "restarting":
        is_restarting = is_alive(ending["process"])
        if is_restarting is None:
            is_restarting = time.time() - ending["written"] < _RESTART_SECONDS
        return "running" if is_restarting else "failed", ending["cause"]
    if ending and ending["state"] == "failed":
        return "failed", ending["cause"]
    is_held = holder.get("state") not in (None, "released")
    if is_held and _is_live(holder):
        return "running", None
    if saved and saved.is_finished:
        return "finished", saved.header["state"].get("stopped_early")
    if ending:
        return "stopped", ending["cause"]
    if is_held:
        who = "process {pid} on {host}".format(**holder["process"])
        return "failed", f"{who} ended without a report: it was killed, or its machine was lost"
    return "stopped", None


def _lock_holder(run: Path) -> dict[str, Any]:
    """Read the lock file of the run's last job. The result is empty if there is none."""
    for _ in range(3):  # The job may be writing it, or a new job may be replacing it.
        files = [path for path in (run / LOCK_FOLDER).glob("*") if path.name.isdecimal()]
        if not files:
            break
        with suppress(FileNotFoundError, ValueError):
            return json.loads(max(files, key=lambda path: int(path.name)).read_bytes())
        time.sleep(0.05)
    return {}


def _is_live(holder: dict[str, Any]) -> bool:
    """Whether the lock's holder is running. On another machine, that is while it keeps renewing the lock."""
    is_running = is_alive(holder["process"])
    return time.time() - holder["beat"] < LEASE_SECONDS if is_running is None else is_running


def _latest_checkpoint(run: Path) -> SavedModel | None:
    for path in reversed(saved_checkpoints(run / CHECKPOINTS)):
        with suppress(DamagedHeader):
            return SavedModel.open(path)
    return None


def _numbers(rows: list[dict[str, Any]], key: str) -> list[Any]:
    return [row[key] for row in rows if isinstance(row.get(key), int | float)]
