"""Download what a job starts from: its run from `checkpoint.upload`, or the first weights at a URL."""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.storage.remote import Outage, Url
from data_tools.util.files import sync
from ds_train.checkpoint.header import HEADER, DamagedHeader
from ds_train.checkpoint.remote.checkpoint import DamagedCopy, RemoteCheckpoint
from ds_train.checkpoint.remote.downloads import download_model
from ds_train.checkpoint.remote.files import RemotePath, download
from ds_train.checkpoint.remote.run_copy import RECORDS, RunCopy, step_folders
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.store import Store
from ds_train.distributed.ranks import Ranks
from ds_train.run import recipe_changes
from ds_train.run.folder import DOWNLOADS, Run
from ds_train.util.ending import forget_ending
from ds_train.util.units import bytes_text

log = logging.getLogger(__name__)


def download_start(run: Run, ranks: Ranks) -> None:
    """Have rank 0 download into the run folder whatever the job needs from a store.

    If `init.weights` is a URL, `run.recipe` then has a path in its place. The saved recipe keeps the URL.
    """
    if ranks.is_rank_zero:
        forget_ending(run.folder)
    copy = run.copy
    if copy:
        ranks.on_rank_zero(lambda: restore(run, copy, ranks.heartbeat.beat))
    url = run.recipe.init.weights
    if isinstance(url, Url):
        path = ranks.on_rank_zero(lambda: _first_weights(run, url, ranks.heartbeat.beat))
        init = run.recipe.init.model_copy(update={"weights": path})
        run.recipe = run.recipe.model_copy(update={"init": init})


def _first_weights(run: Run, url: Url, on_progress: Callable[[], None]) -> Path:
    """Download the first weights, unless the run has saved and so no longer needs them."""
    folder = run.folder / DOWNLOADS
    if run.checkpoints():
        return folder
    return download_model(RemotePath.of(url, run.recipe.data.remote.options), folder, on_progress)


def restore(run: Run, copy: RunCopy, on_progress: Callable[[], None] = lambda: None) -> None:
    """Download the store's newest sound checkpoint and the run's metrics, if the run folder is behind.

    Raises:
        UserError: The store cannot be written, holds another run, or has only damaged checkpoints. Or it is
            down, and the run folder has no checkpoint: starting from the beginning could be wrong.
    """
    own = _own_header(run)
    log.info("looking for checkpoints in %s", copy.url)
    try:
        RunCopy(RemotePath.of(copy.url.impatient()) if own else copy.url).check_place()
    except Outage as error:
        if not own:
            raise
        log.warning("%s. The job goes on from its own folder, and uploads once the store is back", error)
        return

    damaged: dict[RemotePath, str] = {}
    for folder in step_folders(copy.checkpoints):
        try:
            stored = RemoteCheckpoint.open(folder)
            if own:
                copy.check_owner(stored, own["run"])
                if stored.header["step"] <= own["step"]:
                    break
            _check_same_recipe(run, copy, stored)
            _download_run(run, copy, stored, on_progress)
            break
        except (DamagedHeader, DamagedCopy) as error:
            damaged[folder] = str(error)
        except FileNotFoundError:
            if (folder / HEADER).is_file():
                raise  # Only a folder without a header, whose upload was killed, may be passed over.
    if damaged and not run.checkpoints():
        problems = "".join(f"\n  {line}" for problem in damaged.values() for line in problem.splitlines())
        raise UserError(
            f"{copy.url}: no checkpoint is whole:{problems}\n"
            "Restore one, or choose another checkpoint.upload."
        )
    for folder, problem in damaged.items():
        (folder / f"{HEADER}.damaged").write_whole((folder / HEADER).read_bytes())
        (folder / HEADER).delete()
        log.warning("%s. The checkpoint is set aside: its header is now %s.damaged", problem, HEADER)


def _own_header(run: Run) -> dict[str, Any] | None:
    """Return the newest sound header among the run folder's checkpoints."""
    for path in run.checkpoints():
        with suppress(DamagedHeader):
            return SavedModel.open(path).header
    return None


def _check_same_recipe(run: Run, copy: RunCopy, stored: RemoteCheckpoint) -> None:
    changed = recipe_changes.changes(stored.header["identity"], run.identity)
    if changed:
        table = recipe_changes.table(changed, "uploaded run", "this command")
        remedy = "Choose another checkpoint.upload, or pass --fresh to set that run aside."
        raise UserError(f"{copy.url} holds a different run:\n{table}\n{remedy}")


def _download_run(run: Run, copy: RunCopy, stored: RemoteCheckpoint, on_progress: Callable[[], None]) -> None:
    """Put a checkpoint and the run's records into the run folder. The checkpoint appears last, and whole."""
    size = sum(checksum["bytes"] for checksum in stored.files.values())
    log.info("downloading %s (%s)", stored.folder, bytes_text(size))
    scratch = run.folder / DOWNLOADS / "run"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        stored.download(scratch / stored.folder.name, on_progress)
        records = {name: (copy.url / name).size() for name in RECORDS if (copy.url / name).is_file()}
        download(copy.url, records, scratch, on_progress)
        for path in scratch.rglob("*"):
            sync(path)
        run.replace_records([scratch / name for name in records])
        store = Store(run.folder)
        store.adopt(scratch / stored.folder.name)
        store.point_to(stored.header["state"])
    finally:
        shutil.rmtree(run.folder / DOWNLOADS, ignore_errors=True)
