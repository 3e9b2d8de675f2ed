"""Checks of what a recipe reads and writes. Nothing is left in its run folder."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.util.parallel import threaded_map
from ds_train.checkpoint.saved import CHECKPOINTS, saved_checkpoints
from ds_train.commands.doctor.findings import Finding, attempt
from ds_train.commands.plan.workload import open_workload
from ds_train.config import Recipe
from ds_train.modeling.assets import write_assets
from ds_train.modeling.first_weights import first_model
from ds_train.recipe.registry import engine_type
from ds_train.run.folder import Run
from ds_train.util.units import bytes_text

# How many shards of a remote dataset are looked at, and on how many threads.
_REMOTE_SHARDS = 64
_THREADS = 16
_DATA_REMEDY = "correct data.train or data.val, or copy the dataset again; `ds-shard verify` checks all of it"


def nearest_folder(path: Path) -> Path:
    """Return the path if it exists, and otherwise its nearest ancestor that does."""
    return next(filter(Path.exists, (path, *path.parents)))


class Inputs:
    """The checks of a recipe's data, weights and disk, for a job of `world` ranks.

    Attributes:
        shard_counts: The number of shards in each dataset, once `check` has run.
    """

    def __init__(self, recipe: Recipe, world: int) -> None:
        self._recipe = recipe
        self._world = world
        self._run: Run | None = None
        self._deepspeed: dict[str, Any] | None = None
        self.shard_counts: list[int] = []
        self._checkpoint_bytes = 0.0

    def check(self) -> Iterator[Finding]:
        """Run each check that the ones before it have made possible."""
        yield attempt("data", _DATA_REMEDY, self._check_data)
        if self._run:
            yield attempt("recipe", "change the keys that it names", self._check_recipe)
        if self._run or not self._recipe.data.train:
            remedy = "fetch or name what is missing on a machine that can reach it; HF_HOME holds downloads"
            yield attempt("weights", remedy, self._check_weights)
        if self._run:
            yield attempt(
                "samples", "put that right; `ds-shard verify --decode` tries them all", self._check_samples
            )
        yield attempt(
            "disk", "free some space, lower checkpoint.keep, or choose another run.dir", self._check_disk
        )

    def _check_data(self) -> str:
        """Open the datasets, and check that their shards are there and have the right size."""
        run = Run(self._recipe)
        datasets = [*run.train.values(), *run.val.values()]
        for dataset in datasets:
            shards = range(len(dataset.manifest.shards))
            step = math.ceil(len(shards) / _REMOTE_SHARDS) if dataset.files.is_remote else 1
            list(threaded_map(dataset.files.check, shards[::step], _THREADS))
        self._run = run
        self.shard_counts = [len(dataset.manifest.shards) for dataset in datasets]
        return f"{sum(map(len, datasets)):,} samples in {sum(self.shard_counts):,} shards"

    def _check_recipe(self) -> str:
        """Check the recipe against the world size and the run folder."""
        assert self._run
        self._deepspeed = self._run.check(self._world)
        saved = self._run.checkpoints()
        return f"would resume from {saved[0]}" if saved else f"would start a run in {self._run.folder}"

    def _check_weights(self) -> str:
        """Find the model's first weights, as a new run would."""
        recipe = self._recipe
        if recipe.init.branch or (self._run and self._run.checkpoints()):
            return "come from the checkpoint"
        with tempfile.TemporaryDirectory() as assets:
            write_assets(
                engine_type(recipe), recipe, self._run.train.values() if self._run else (), Path(assets)
            )
            return first_model(engine_type(recipe)(recipe, Path(assets))).summary

    def _check_samples(self) -> str:
        """Load a micro-batch of each kind of sample, and note the sizes that later checks need."""
        assert self._run
        with open_workload(self._recipe, opened=self._run.train) as workload:
            for dataset in self._run.val.values():
                workload.engine.check_dataset(dataset)
            batches = workload.micro_batches(self._recipe.train.micro_batch)
            if self._deepspeed:
                self._checkpoint_bytes = workload.footprint(
                    self._deepspeed, self._recipe, self._world
                ).checkpoint
        good = sum(len(batch.rows) for batch in batches)
        bad = [sample for batch in batches for sample in batch.bad_samples]
        if len(bad) > max(good // 10, 1):
            raise UserError(
                f"{len(bad)} of {good + len(bad)} are unusable; {bad[0]['key']}: {bad[0]['error']}"
            )
        return f"{good} of {good + len(bad)} that were tried are usable"

    def _check_disk(self) -> str:
        """Check that the run's folder can be written, and has room for its checkpoints."""
        policy = self._recipe.checkpoint
        folder = nearest_folder(self._recipe.run.dir)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UserError(f"{folder}: is not a folder that can be written to")
        # One more is written before the oldest is removed.
        count = policy.keep + 1 + len(policy.keep_lowest) + len(policy.keep_highest)
        held = len(saved_checkpoints(self._recipe.run.dir / CHECKPOINTS))
        needed = max(count - held, 1) * self._checkpoint_bytes
        free = shutil.disk_usage(folder).free
        text = f"{bytes_text(free)} free in {folder}"
        if needed:
            text += f"; checkpoints need {bytes_text(needed)}"
        if free < needed:
            raise UserError(text)
        return text
