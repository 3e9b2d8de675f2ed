"""A run's inputs and its folder. Needs no torch, so mistakes are found before any rank starts."""

import json
import platform
import shlex
import shutil
import uuid
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.files import check_format, read_settings, write_atomically
from data_tools.reader import Dataset
from ds_train import branch, identity
from ds_train.checkpoint.header import ASSETS, RECIPE, RUN_HEADER, DamagedHeader, copy_assets
from ds_train.checkpoint.saved import CHECKPOINTS, SavedModel, saved_checkpoints
from ds_train.config import DatasetEntry, Recipe
from ds_train.data.mixture import Mixture
from ds_train.recipe import dump_recipe, run_identity
from ds_train.runtime.ds_config import resolve_deepspeed
from ds_train.state import RunState

METRICS, PREVIEWS, PROFILES = "metrics.jsonl", "previews", "profiles"
FORMAT, VERSION = "ds-train run", 1
_PACKAGES = (
    "ds-train",
    "torch",
    "deepspeed",
    "transformers",
    "tokenizers",
    "numpy",
    "pillow",
    "simplejpeg",
    "av",
)


def open_datasets(entries: dict[str, DatasetEntry], recipe: Recipe) -> dict[str, Dataset]:
    return {name: Dataset(entry.path, recipe.data.remote.options) for name, entry in entries.items()}


class Run:
    def __init__(self, recipe: Recipe) -> None:
        if not recipe.data.train:
            raise UserError("no training data: pass data.train=DATASET (see `ds-shard pack` and `generate`)")
        if (recipe.checkpoint.keep_lowest or recipe.checkpoint.keep_highest) and not recipe.data.val:
            raise UserError("the best checkpoints are chosen by evaluation: pass data.val=DATASET")
        self.recipe, self.folder = recipe, recipe.run.dir
        self.train = open_datasets(recipe.data.train, recipe)
        self.val = open_datasets(recipe.data.val, recipe)
        fingerprints = [dataset.manifest.fingerprint for dataset in self.train.values()]
        if len(set(fingerprints)) < len(fingerprints):
            raise UserError("data.train names the same data twice; list it once and give it a weight")
        self.identity = {
            **run_identity(recipe),
            "data.train (content)": fingerprints,
            "data.train (weights)": [entry.weight for entry in recipe.data.train.values()],
            "data.train (repeats)": [entry.repeat for entry in recipe.data.train.values()],
        }

    def check(self, world: int) -> dict[str, Any]:
        """Everything that can be checked without building a model. Returns DeepSpeed's settings."""
        mixture, init = Mixture(self.recipe, self.train), self.recipe.init
        config = resolve_deepspeed(self.recipe, world, mixture.total_steps)
        if self.checkpoints():
            return config
        if init.branch:
            mixture.check_steps_remain(
                branch.first_state(branch.find_parent(init.branch), self.recipe, self.identity).step
            )
        elif init.weights:
            SavedModel.find(init.weights)
        return config

    def checkpoints(self) -> list[Path]:
        """Newest first. Refuses a folder that holds anything but this run."""
        if not (self.folder / RUN_HEADER).is_file():
            if taken := [
                name for name in (RECIPE, ASSETS, CHECKPOINTS, METRICS) if (self.folder / name).exists()
            ]:
                raise UserError(
                    f"{self.folder}: is not a run folder, but holds {taken[0]}; choose another run.dir"
                )
            return []
        check_format(read_settings(self.folder / RUN_HEADER), FORMAT, VERSION, self.folder / RUN_HEADER)
        found = saved_checkpoints(self.folder / CHECKPOINTS)[::-1]
        for path in found:
            with suppress(DamagedHeader):
                self._check_same_run(SavedModel.open(path).header["identity"])
                break
        return found

    def _check_same_run(self, saved: dict[str, Any]) -> None:
        if not (changed := identity.changes(saved, self.identity)):
            return
        if "train.micro_batch" in changed and not self.recipe.data.lanes:
            changed.pop("data.lanes", None)  # It only followed.
        folder = shlex.quote(str(self.folder))
        if fixed := [key for key in changed if key in branch.FIXED_KEYS or key.startswith("init.")]:
            remedy = (
                f"Choose another run.dir. To start it from this run's weights, add init.weights={folder}\n"
                f"(`ds-train branch` keeps the optimizer too, but not if {' or '.join(fixed)} changes.)"
            )
        else:
            keys = " ".join(self._override(key, now) for key, (_, now) in changed.items())
            remedy = f"To go on with these changes, branch:\n  ds-train branch {folder} NEW_RUN {keys}"
        table = identity.table(changed, "saved run", "this command")
        raise UserError(f"{self.folder} holds a different run:\n{table}\n{remedy}")

    def _override(self, key: str, value: Any) -> str:
        if key.startswith("data.train "):
            key, value = "data.train", self.recipe.model_dump(mode="json", exclude_none=True)["data"]["train"]
        return shlex.quote(f"{key}={value if isinstance(value, str) else json.dumps(value)}")

    def prepare(self, saved: SavedModel | None, state: RunState, is_new: bool) -> None:
        """Write the folder's files, on one rank. `saved` is the checkpoint that the job starts from."""
        self.folder.mkdir(parents=True, exist_ok=True)
        header = {
            "format": FORMAT,
            "version": VERSION,
            "id": uuid.uuid4().hex[:12] if is_new else self.id,
            "parent": state.parent,
            "packages": {
                "python": platform.python_version(),
                **{name: metadata.version(name) for name in _PACKAGES},
            },
        }
        write_atomically(self.folder / RUN_HEADER, json.dumps(header, indent=1) + "\n")
        write_atomically(self.folder / RECIPE, dump_recipe(self.recipe))
        shutil.rmtree(self.assets, ignore_errors=True)
        if saved:
            copy_assets(saved.assets, self.assets)

    @property
    def assets(self) -> Path:
        return self.folder / ASSETS

    @property
    def id(self) -> str:
        return read_settings(self.folder / RUN_HEADER)["id"]
