"""Publish and prune the checkpoints in a run's `checkpoints/` folder.

The ranks write their files into a scratch folder. `Store.publish` then adds the header and renames that
folder, so a checkpoint appears whole or not at all. `ds_train/training/saver.py` calls it.
"""

import re
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.util.files import naming, sync, write_atomically
from ds_train.checkpoint import header, links
from ds_train.checkpoint.holds import excluding_readers
from ds_train.checkpoint.saved import CHECKPOINTS, LATEST, checkpoint_name, saved_checkpoints
from ds_train.checkpoint.zero.frozen import frozen_file
from ds_train.tensors import checksums
from ds_train.tensors.checksums import Checksum

_MAX_POINTER_BYTES = 64


class Store:
    """The `checkpoints/` folder of the run in the folder `run`. Only one rank changes it."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self.folder = run / CHECKPOINTS
        self._scratch = self.folder / ".partial"

    def new_scratch(self) -> Path:
        """Return the path of a new scratch folder, in which a job writes its checkpoints.

        Each job has its own, because a killed job's ranks may not all have stopped writing yet.
        """
        return self._scratch / uuid.uuid4().hex[:12]

    def clear_scratch(self) -> None:
        """Delete every job's unfinished checkpoints."""
        shutil.rmtree(self._scratch, ignore_errors=True)

    def publish(self, partial: Path, rank_files: Mapping[str, Checksum], facts: Mapping[str, Any]) -> None:
        """Complete a checkpoint, flush it to the disk, and rename it into place.

        Args:
            partial: The checkpoint's folder in the scratch folder, already under its final name.
            rank_files: The checksums of the files that the ranks have written or linked there.
            facts: The content of its header.
        """
        for name, expected in rank_files.items():
            problem = checksums.size_problem(partial / name, expected)
            if problem:
                raise UserError(f"{problem}; every machine must see the same run folder")
        linked = self._link_assets(partial)
        header.copy_description(self._run, partial)
        for path in partial.rglob("*"):
            if path.name not in rank_files:
                sync(path)
        files = header.list_files(partial, {**rank_files, **linked})
        header.write_header(partial, header.CHECKPOINT_FORMAT, {**facts, "files": files})
        header.read_header(partial)  # Older checkpoints are about to be pruned in favour of this one.
        self.adopt(partial)

    def adopt(self, checkpoint: Path) -> None:
        """Rename a whole checkpoint into place, from elsewhere in the run folder."""
        target = self.folder / checkpoint.name
        self.folder.mkdir(exist_ok=True)
        if target.exists():  # What a user had kept in a checkpoint that was pruned.
            self.set_aside(target, ending="files")
        checkpoint.rename(target)
        sync(self.folder)

    def _link_assets(self, partial: Path) -> dict[str, Checksum]:
        """Link a new checkpoint to the latest one's large assets, and return their checksums."""
        earlier = saved_checkpoints(self.folder)
        if not earlier:
            return {}
        has_frozen = (partial / frozen_file(0)).is_file()
        min_bytes = links.MIN_LINKED_ASSET_BYTES_BESIDE_FROZEN if has_frozen else links.MIN_LINKED_ASSET_BYTES
        return links.link_assets(self._run, earlier[-1], partial, min_bytes)

    def mend_assets(self, checkpoint: Path) -> list[Path]:
        """Repair a checkpoint's damaged assets that others share, from the run's copies where those match.

        Falling back on an earlier checkpoint would not help, since it has the same file.

        Returns:
            The files that were repaired.
        """
        mended = []
        with suppress(header.DamagedHeader):
            listed = header.read_header(checkpoint).get("files", {})
            for path in sorted((checkpoint / header.ASSETS).rglob("*")):
                name = path.relative_to(checkpoint).as_posix()
                if name not in listed or path.stat().st_nlink == 1:
                    continue
                own_copy = self._run / name
                if checksums.problem(path, listed[name]) and not checksums.problem(own_copy, listed[name]):
                    with naming(path):
                        shutil.copyfile(own_copy, path)  # In place, which repairs every link to it.
                    sync(path)
                    mended.append(path)
        return mended

    def amend(self, state: Mapping[str, Any]) -> None:
        """Replace the state of a checkpoint whose tensors have not changed."""
        path = self.folder / checkpoint_name(state["step"])
        header.write_header(path, header.CHECKPOINT_FORMAT, header.read_header(path) | {"state": state})

    def point_to(self, state: Mapping[str, Any]) -> None:
        """Write `latest`, as DeepSpeed does, and a file like it for each best checkpoint."""
        tags = {name: tag for name, tag in pointers(state).items() if (self.folder / tag).is_dir()}
        for name, tag in tags.items():
            write_atomically(self.folder / name, tag)
        for path in self.folder.glob("best-*"):
            if path.name not in tags and _is_pointer(path):
                path.unlink()

    def prune(self, state: Mapping[str, Any], latest: int) -> None:
        """Delete the checkpoints that are neither among the `latest` last, nor kept, nor being read.

        Only call this once the checkpoint with this state is whole and on disk.
        """
        kept = kept_names(state)
        now = self.folder.stat().st_mtime  # By the file system's clock, which has also dated the leases.
        for old in saved_checkpoints(self.folder)[:-latest]:
            if old.name in kept or old.is_symlink():
                continue
            # Without a sound header, there is no telling which files are ours.
            with suppress(FileNotFoundError, header.DamagedHeader):
                self._delete(old, now)

    def _delete(self, checkpoint: Path, now: float) -> None:
        """Delete the files that were saved for a checkpoint, unless it is being read. A user's files stay."""
        hidden = self._scratch / checkpoint.name
        with excluding_readers(checkpoint, now) as is_unused:
            if not is_unused:
                return
            (checkpoint / f".{header.HEADER}.partial").unlink(missing_ok=True)  # Of a killed `amend`.
            own = header.own_files(checkpoint)
            files = {path for path in checkpoint.rglob("*") if path.is_symlink() or not path.is_dir()}
            if files - set(own):
                _delete_in_place(own, checkpoint)
                return
            self._scratch.mkdir(exist_ok=True)
            checkpoint.rename(hidden)  # Out of sight first, so that none is seen half deleted.
        shutil.rmtree(hidden, ignore_errors=True)

    def set_aside(self, folder: Path, ending: str = "damaged") -> Path:
        """Rename a folder so that it is neither resumed from nor pruned, and return its new path."""
        target = folder.with_name(f"{folder.name}.{ending}")
        while target.exists():
            target = target.with_name(f"{target.name}-again")
        return folder.rename(target)


def pointers(state: Mapping[str, Any]) -> dict[str, str]:
    """Return the checkpoint that `latest` and each `best-*` file should name, by the file's name."""
    names = {LATEST: checkpoint_name(state["step"])}
    for metric, best in state["best"].items():
        names["best-" + re.sub(r"[^\w@.+-]+", "-", metric)] = checkpoint_name(best["step"])
    return names


def kept_names(state: Mapping[str, Any]) -> set[str]:
    """Name the checkpoints that a run in this state never prunes: its latest, its best and its multiples."""
    steps = [state["step"], *state["kept_steps"], *(best["step"] for best in state["best"].values())]
    return set(map(checkpoint_name, steps))


def _is_pointer(path: Path) -> bool:
    """Whether a file holds only a checkpoint's name, as those of `point_to` do."""
    is_small = path.is_file() and path.stat().st_size < _MAX_POINTER_BYTES
    return is_small and bool(re.fullmatch(rb"step-\d+", path.read_bytes()))


def _delete_in_place(files: list[Path], checkpoint: Path) -> None:
    """Delete these files of a checkpoint, and the subfolders that this leaves empty."""
    for path in files:
        path.unlink()
    folders = {checkpoint / header.ASSETS, *(folder for path in files for folder in path.parents)}
    for folder in sorted(folders, reverse=True):
        if checkpoint in folder.parents:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()
