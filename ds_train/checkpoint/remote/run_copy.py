"""Keep a copy of a run in a store, for `checkpoint.upload`.

The copy is laid out as a run folder is, so any tool that downloads it gives a run that resumes.
"""

import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from ds_train.checkpoint.header import HEADER, LOCK_FOLDER, RECIPE, RUN_HEADER, DamagedHeader
from ds_train.checkpoint.remote.checkpoint import DamagedCopy, RemoteCheckpoint, delete_unfinished
from ds_train.checkpoint.remote.files import RemotePath, download
from ds_train.checkpoint.saved import CHECKPOINTS, OUR_NAMES, SavedModel, saved_checkpoints
from ds_train.checkpoint.saved_secrets import settings_with_secrets
from ds_train.checkpoint.store import kept_names, pointers

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
# What a run has besides its checkpoints. run.json comes first, as it marks the folder as a run's.
RECORDS = (RUN_HEADER, RECIPE, METRICS)


def step_folders(checkpoints: RemotePath) -> list[RemotePath]:
    """List the folders of a run's `checkpoints/` in a store, newest first. Some may be unfinished."""
    matches = filter(None, (re.fullmatch(OUR_NAMES, name) for name in checkpoints.names()))
    return [checkpoints / match[0] for match in sorted(matches, key=lambda match: -int(match[1]))]


def whole_checkpoints(checkpoints: RemotePath) -> Iterator[RemoteCheckpoint]:
    """Yield the checkpoints in such a folder that have a sound header, newest first."""
    for folder in step_folders(checkpoints):
        with suppress(FileNotFoundError, DamagedHeader):
            yield RemoteCheckpoint.open(folder)


class RunCopy:
    """The copy of a run at `url`. Only the job that holds the run folder's lock changes it."""

    def __init__(self, url: RemotePath) -> None:
        self.url = url
        self.checkpoints = url / CHECKPOINTS

    def check_place(self) -> None:
        """Raise UserError unless this job can write here, and would replace nothing but a run's files."""
        probe = self.url / ".write-test"
        try:
            probe.write_whole(b"")
        except FileNotFoundError:
            raise UserError(f"{self.url}: cannot be written, as its bucket does not exist") from None
        probe.delete()
        names = self.url.names()
        if LOCK_FOLDER in names:
            raise UserError(
                f"{self.url}: is a run's own folder, and no copy; choose another checkpoint.upload"
            )
        in_the_way = [name for name in (*RECORDS, CHECKPOINTS) if name in names]
        if in_the_way and RUN_HEADER not in names:
            raise UserError(
                f"{self.url}: holds {in_the_way[0]}, but is not a run; choose another checkpoint.upload"
            )

    def latest(self) -> RemoteCheckpoint | None:
        """Return the newest checkpoint in the store, if there is any."""
        return next(whole_checkpoints(self.checkpoints), None)

    def check_owner(self, stored: RemoteCheckpoint, run_id: str) -> None:
        """Raise UserError if a checkpoint in the store is not one of the run with this id."""
        if stored.header["run"] != run_id:
            raise UserError(
                f"{self.url}: holds another run, at step {stored.header['step']}; "
                "choose another checkpoint.upload"
            )

    def update(self, run: Path, keep: int) -> int:
        """Upload the run's latest checkpoint, then any earlier one that the store lacks, and prune.

        Args:
            run: The run folder, which has a checkpoint.
            keep: How many of the latest checkpoints stay in the store.

        Returns:
            The step of the newest checkpoint in the store.
        """
        local = saved_checkpoints(run / CHECKPOINTS)
        saved = SavedModel.find(local[-1])  # The run does not prune it until it is uploaded.
        state = saved.header["state"]
        previous = self.latest()
        if previous:
            self.check_owner(previous, saved.header["run"])
            if previous.header["step"] > state["step"]:
                return previous.header["step"]  # This job is doing steps again, and the store is ahead.

        self._upload_records(run)  # First, so that no checkpoint's step lacks its metrics.
        latest = self._upload(saved.path, previous)
        del saved
        self._point_to(state)
        for path in local[-2::-1]:
            is_behind = saved_checkpoints(run / CHECKPOINTS)[-1] != local[-1]
            is_wanted = path.name in kept_names(state) or (path in local[-keep:] and not is_behind)
            if is_wanted and not (self.checkpoints / path.name / HEADER).is_file():
                self._upload_earlier(path, latest)
                self._point_to(state)
        self._prune(run, state, keep)
        return state["step"]

    def _upload_records(self, run: Path) -> None:
        for name in RECORDS:
            if (run / name).is_file():
                with tempfile.TemporaryDirectory() as scratch:  # The job keeps appending to its metrics.
                    (self.url / name).put_whole(Path(shutil.copy(run / name, scratch)))

    def _upload_earlier(self, path: Path, latest: RemoteCheckpoint) -> None:
        """Upload an earlier checkpoint if it is sound, and keep the run from pruning it meanwhile."""
        try:
            saved = SavedModel.open(path).held()
            if not settings_with_secrets(path / RECIPE):
                self._upload(saved.path, latest)
        except (FileNotFoundError, DamagedHeader, DamagedCopy) as error:
            if path in saved_checkpoints(path.parent):  # Otherwise it has just been pruned.
                log.warning("%s. The checkpoint is not uploaded", error)

    def _upload(self, path: Path, previous: RemoteCheckpoint | None) -> RemoteCheckpoint:
        if settings_with_secrets(path / RECIPE):
            raise UserError(
                f"{path}: an earlier release saved a URL's secret in it, so it stays on this disk"
            )
        checkpoint = RemoteCheckpoint.with_header(self.checkpoints / path.name, (path / HEADER).read_bytes())
        checkpoint.upload(path, previous)
        return checkpoint

    def _point_to(self, state: Mapping[str, Any]) -> None:
        """Write `latest` and the `best-*` files, each once its checkpoint is in the store."""
        for name, tag in pointers(state).items():
            if (self.checkpoints / tag / HEADER).is_file():
                (self.checkpoints / name).write_whole(tag.encode())

    def _prune(self, run: Path, state: Mapping[str, Any], keep: int) -> None:
        """Delete unfinished uploads, and the checkpoints that neither the recipe nor the run folder keeps."""
        kept = kept_names(state) | {path.name for path in saved_checkpoints(run / CHECKPOINTS)}
        newer = 0
        for folder in step_folders(self.checkpoints):
            if not (folder / HEADER).is_file():
                delete_unfinished(folder)
                continue
            newer += 1
            if newer > keep and folder.name not in kept:
                with suppress(DamagedHeader):  # There is no telling which files are ours.
                    RemoteCheckpoint.open(folder).delete()

    def set_aside(self, subfolder: str) -> None:
        """Move the run into a subfolder of its URL. Nothing is deleted before all of it has been copied."""
        aside = RunCopy(self.url / subfolder)
        stored = list(whole_checkpoints(self.checkpoints))
        for name in RECORDS:
            if (self.url / name).is_file():
                _copy(self.url / name, aside.url / name)
        for checkpoint in stored:
            _copy_checkpoint(checkpoint, aside.checkpoints / checkpoint.folder.name)
        aside._point_to(stored[0].header["state"])
        for checkpoint in reversed(stored):
            checkpoint.delete()
        for name in pointers(stored[0].header["state"]):
            (self.checkpoints / name).delete()


def _copy_checkpoint(source: RemoteCheckpoint, folder: RemotePath) -> None:
    copy = RemoteCheckpoint(folder, source.header, source.header_bytes)
    copy.write(lambda name: _copy(source.folder / name, folder / name))


def _copy(source: RemotePath, target: RemotePath) -> None:
    """Copy a file within a store, by way of this machine if the store cannot do it."""
    if not target.try_copy(source):
        with tempfile.TemporaryDirectory() as scratch:
            download(source / "..", {source.name: source.size()}, Path(scratch))
            target.put(Path(scratch, source.name))
