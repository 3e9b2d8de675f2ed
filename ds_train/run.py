"""A run's inputs and its folder. Needs no torch, so mistakes are found before any rank starts."""

import json
import platform
import shutil
import uuid
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_tools.errors import UserError
from data_tools.files import check_format, read_settings, write_atomically
from data_tools.reader import Dataset
from ds_train.checkpoint.folder import ASSETS, CHECKPOINTS, RECIPE, SavedModel, latest_checkpoint
from ds_train.config import DatasetEntry, Recipe
from ds_train.data.mixture import Mixture
from ds_train.recipe import dump_recipe, run_identity
from ds_train.runtime.ds_config import resolve_deepspeed

if TYPE_CHECKING:
    from ds_train.task import Engine

HEADER, METRICS = "run.json", "metrics.jsonl"
FORMAT, VERSION = "ds-train run", 1
_PACKAGES = ("ds-train", "torch", "deepspeed", "transformers", "tokenizers", "numpy", "pillow")


def open_datasets(entries: dict[str, DatasetEntry]) -> dict[str, Dataset]:
    return {name: Dataset(entry.path) for name, entry in entries.items()}


class Run:
    def __init__(self, recipe: Recipe) -> None:
        if not recipe.data.train:
            raise UserError("no training data: pass data.train=DATASET (see `ds-shard pack` and `generate`)")
        self.recipe, self.folder = recipe, recipe.run.dir
        self.train, self.val = open_datasets(recipe.data.train), open_datasets(recipe.data.val)
        fingerprints = [dataset.manifest.fingerprint for dataset in self.train.values()]
        if len(set(fingerprints)) < len(fingerprints):
            raise UserError("data.train names the same data twice; list it once and give it a weight")
        weights = [entry.weight for entry in recipe.data.train.values()]
        self.identity = {
            **run_identity(recipe),
            "data.train (content)": fingerprints,
            "data.train (weights)": weights,
        }

    def check(self, world: int) -> None:
        """Everything that can be checked without building a model."""
        resolve_deepspeed(self.recipe, world, Mixture(self.recipe, self.train).total_steps)
        if not self.resume_point() and self.recipe.init.weights:
            SavedModel.find(self.recipe.init.weights)

    def resume_point(self) -> SavedModel | None:
        if not (self.folder / HEADER).is_file():
            if taken := [
                name for name in (RECIPE, ASSETS, CHECKPOINTS, METRICS) if (self.folder / name).exists()
            ]:
                raise UserError(
                    f"{self.folder}: is not a run folder, but holds {taken[0]}; choose another run.dir"
                )
            return None
        check_format(read_settings(self.folder / HEADER), FORMAT, VERSION, self.folder / HEADER)
        if checkpoint := latest_checkpoint(self.folder / CHECKPOINTS):
            self._check_same_run(checkpoint.header["identity"])
        return checkpoint

    def _check_same_run(self, saved: dict[str, Any]) -> None:
        # A key that the checkpoint lacks is newer than it, and its default keeps the older behaviour.
        rows = [
            (key, str(saved[key]), str(now))
            for key, now in self.identity.items()
            if saved.get(key, now) != now
        ]
        if not rows:
            return
        rows.insert(0, ("key", "saved run", "this command"))
        key_width, saved_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        table = "\n".join(f"  {key:{key_width}}  {before:{saved_width}}  {now}" for key, before, now in rows)
        raise UserError(
            f"{self.folder} holds a different run:\n{table}\n"
            f"Choose another run.dir. To start it from this run's weights, add init.weights={self.folder}"
        )

    def start(self, engine_type: "type[Engine[Any]]") -> SavedModel | None:
        """Prepare the folder, on one rank. Returns the checkpoint to resume from."""
        checkpoint = self.resume_point()
        self.folder.mkdir(parents=True, exist_ok=True)
        header = {
            "format": FORMAT,
            "version": VERSION,
            "id": self.id if checkpoint else uuid.uuid4().hex[:12],
            "packages": {
                "python": platform.python_version(),
                **{name: metadata.version(name) for name in _PACKAGES},
            },
        }
        write_atomically(self.folder / HEADER, json.dumps(header, indent=1) + "\n")
        write_atomically(self.folder / RECIPE, dump_recipe(self.recipe))
        if not checkpoint:
            parent = self.recipe.init.weights
            inherited = SavedModel.find(parent).assets if parent else None
            shutil.rmtree(self.assets, ignore_errors=True)
            self.assets.mkdir()
            engine_type.write_assets(self.recipe, list(self.train.values()), self.assets, inherited)
        return checkpoint

    @property
    def assets(self) -> Path:
        return self.folder / ASSETS

    @property
    def id(self) -> str:
        return read_settings(self.folder / HEADER)["id"]
