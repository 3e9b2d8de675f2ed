"""Open a run only to read it: its recipe, its data, and the checkpoint that a step follows."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from data_tools.errors import UserError
from ds_train.checkpoint.header import ASSETS, RECIPE, RUN_HEADER, DamagedHeader, read_record
from ds_train.checkpoint.saved import CHECKPOINTS, SavedModel, saved_checkpoints
from ds_train.recipe.loading import load_recipe, run_identity
from ds_train.run import recipe_changes
from ds_train.run.folder import Run
from ds_train.run.state import RunState

# Nothing is evaluated, so the validation data need not be on this machine.
_NO_EVALUATION = (
    "data.val={}",
    "eval.at_start=false",
    "eval.early_stopping={lowest: null, highest: null}",
    "checkpoint={keep_lowest: null, keep_highest: null, upload: null}",
)
_LARGEST_COPIED_ASSET = 16 << 20


class StoredRun:
    """A run that is open for reading, for the length of a `with` block.

    Args:
        overrides: `key=value` changes to those keys of its recipe that a resume may change.

    Attributes:
        run: Its recipe and training data. Its `assets` are a copy, because a task may add to them.
        state: The state of its latest checkpoint, or that of a new run.
        parent: For a branch, the record of the checkpoint that it started from.
    """

    def __init__(self, folder: Path, overrides: Sequence[str]) -> None:
        if not (folder / RUN_HEADER).is_file():
            raise UserError(f"{folder}: is not a run folder; name the run.dir of a run that has started")
        recipe = load_recipe(folder / RECIPE, [*overrides, *_NO_EVALUATION, f"run.dir={folder}"])
        self.run = Run(recipe)
        self.parent = read_record(folder / RUN_HEADER).get("parent")
        latest = self._latest_header()
        self.state = RunState(**latest.get("state", {}))
        if self.parent and not latest:
            raise UserError(f"{folder}: is a branch that has no checkpoint, so it has taken no step")

        named = [override for override in overrides if override.startswith("task=")]
        identity = latest.get("identity") or {
            **self.run.identity,
            **run_identity(load_recipe(folder / RECIPE, named)),
        }
        changed = recipe_changes.changes(identity, self.run.identity)
        if changed:
            table = recipe_changes.table(changed, "saved run", "this command")
            raise UserError(f"{folder}: these changes would make it another run:\n{table}")

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory()
        self.run.assets = Path(self._scratch.name, ASSETS)
        shutil.copytree(self.run.folder / ASSETS, self.run.assets, copy_function=_copy_or_link)
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def _latest_header(self) -> dict[str, Any]:
        for path in reversed(saved_checkpoints(self.run.folder / CHECKPOINTS)):
            with suppress(DamagedHeader):
                return SavedModel.open(path).header
        return {}

    def check_step(self, step: int, total_steps: int | None = None) -> None:
        """Refuse a step that is not one of this run's own."""
        if total_steps and step > total_steps:
            raise UserError(f"{self.run.folder}: has only {total_steps} steps")
        if self.parent and step <= self.parent["step"]:
            raise UserError(
                f"{self.run.folder}: branched off after step {self.parent['step']}, from "
                f"{self.parent['checkpoint']}; replay step {step} of that run"
            )

    def checkpoints_before(self, step: int) -> list[Path]:
        """List the checkpoints from which a step can be replayed, nearest first. A branch's parent is last.

        Raises:
            UserError: The run has not taken such a step, and never will.
        """
        self.check_step(step, self._latest_header().get("total_steps"))
        if self.run.recipe.train.skips(step):
            raise UserError(f"{self.run.folder}: train.skip leaves out step {step}; --samples still lists it")
        own = saved_checkpoints(self.run.folder / CHECKPOINTS)
        found = [path for path in reversed(own) if int(path.name.rpartition("-")[2]) < step]
        if self.parent:
            with suppress(UserError, OSError):
                parent = SavedModel.open(Path(self.parent["checkpoint"]))
                if all(parent.header.get(key) == self.parent[key] for key in ("run", "step")):
                    found.append(parent.path)
        return found


def _copy_or_link(source: str, target: str) -> None:
    """Copy an asset, unless it is large, as a frozen network's weights are."""
    if Path(source).stat().st_size > _LARGEST_COPIED_ASSET:
        Path(target).symlink_to(source)
    else:
        shutil.copyfile(source, target)
