"""A run's `checkpoints/` folder, in which a checkpoint appears whole or not at all. One rank keeps it."""

import re
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.files import sync, write_atomically
from ds_train.checkpoint import header
from ds_train.checkpoint.checksums import Checksum, size_problem
from ds_train.checkpoint.saved import CHECKPOINTS, LATEST, checkpoint_name, saved_checkpoints


class Store:
    def __init__(self, run: Path) -> None:
        self._run, self.folder = run, run / CHECKPOINTS
        self._scratch = self.folder / ".partial"

    def new_scratch(self) -> Path:
        """One for each job, because a killed job's ranks may not all have stopped writing yet."""
        return self._scratch / uuid.uuid4().hex[:12]

    def clear_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def publish(self, partial: Path, rank_files: Mapping[str, Checksum], facts: Mapping[str, Any]) -> None:
        """`rank_files` are on disk already."""
        for name, expected in rank_files.items():
            if problem := size_problem(partial / name, expected):
                raise UserError(f"{problem}; every machine must see the same run folder")
        header.copy_description(self._run, partial)
        for path in partial.rglob("*"):
            if path.name not in rank_files:
                sync(path)
        files = header.list_files(partial, rank_files)
        header.write_header(partial, header.CHECKPOINT_FORMAT, {**facts, "files": files})
        partial.rename(self.folder / partial.name)
        sync(self.folder)

    def amend(self, state: Mapping[str, Any]) -> None:
        """Replace the state of a checkpoint whose tensors have not changed."""
        path = self.folder / checkpoint_name(state["step"])
        header.write_header(path, header.CHECKPOINT_FORMAT, header.read_header(path) | {"state": state})

    def point_to(self, state: Mapping[str, Any]) -> None:
        """Write `latest`, as DeepSpeed does, and a file like it for each best checkpoint."""
        steps = {LATEST: state["step"]}
        steps |= {
            "best-" + re.sub(r"[^\w@.+-]+", "-", metric): best["step"]
            for metric, best in state["best"].items()
        }
        tags = {name: checkpoint_name(step) for name, step in steps.items()}
        tags = {name: tag for name, tag in tags.items() if (self.folder / tag).is_dir()}
        for name, tag in tags.items():
            write_atomically(self.folder / name, tag)
        for path in self.folder.glob("best-*"):
            if path.name not in tags and path.is_file():
                path.unlink()

    def prune(self, state: Mapping[str, Any], latest: int) -> None:
        """Only call this once the checkpoint with this state is whole and on disk."""
        steps = [state["step"], *state["kept_steps"], *(best["step"] for best in state["best"].values())]
        kept = set(map(checkpoint_name, steps))
        for old in saved_checkpoints(self.folder)[:-latest]:
            if old.name not in kept:
                self._scratch.mkdir(exist_ok=True)
                with suppress(FileNotFoundError):
                    old.rename(self._scratch / old.name)  # Out of sight first, so none is seen half deleted.
                shutil.rmtree(self._scratch / old.name, ignore_errors=True)

    def set_aside(self, damaged: Path) -> Path:
        """Keep it for whoever wants to salvage it, under a name that is neither resumed from nor pruned."""
        target = damaged.with_name(f"{damaged.name}.damaged")
        while target.exists():
            target = target.with_name(f"{target.name}-again")
        return damaged.rename(target)
