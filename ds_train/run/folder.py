"""Open a run's datasets, and check and prepare its folder.

This needs no torch, so mistakes are found before any rank starts.
"""

import filecmp
import json
import logging
import shlex
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.secrets import hide_all
from data_tools.util.files import check_format, write_atomically
from ds_train.checkpoint.header import ASSETS, RECIPE, RUN_HEADER, DamagedHeader, read_record
from ds_train.checkpoint.saved import CHECKPOINTS, SavedModel, saved_checkpoints
from ds_train.checkpoint.saved_secrets import copy_recipe
from ds_train.config import DatasetEntry, Recipe
from ds_train.data.mixture import Mixture
from ds_train.recipe.loading import dump_recipe, run_identity
from ds_train.run import branch, recipe_changes
from ds_train.run.job_records import changed_files, describe_job, earlier_jobs
from ds_train.run.state import RunState
from ds_train.util.ending import forget_ending
from ds_train.zero.ds_config import resolve_deepspeed

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
PREVIEWS = "previews"
PROFILES = "profiles"
FORMAT = "ds-train run"
VERSION = 1
# What later jobs would have replaced, in a folder for each job.
EARLIER = "earlier"
# A job that starts from the beginning writes these anew.
_RECORDS = (METRICS, PREVIEWS, PROFILES, "tensorboard")
_NEW_ASSETS = ".assets.partial"


def open_datasets(entries: dict[str, DatasetEntry], recipe: Recipe) -> dict[str, Dataset]:
    """Open the datasets of `data.train` or `data.val`, by name."""
    return {name: Dataset(entry.path, recipe.data.remote.options) for name, entry in entries.items()}


class Run:
    """A recipe with its open datasets and its folder. A run may take many jobs to finish.

    Attributes:
        train: The datasets of `data.train`, by name.
        val: The datasets of `data.val`, by name.
        assets: The folder of files that the task needs besides weights, such as a tokenizer.
        identity: The keys that fix the loss curve. A job resumes only a run that has the same ones.
    """

    def __init__(self, recipe: Recipe) -> None:
        if not recipe.data.train:
            raise UserError("no training data: pass data.train=DATASET (see `ds-shard pack` and `generate`)")
        if (recipe.checkpoint.keep_lowest or recipe.checkpoint.keep_highest) and not recipe.data.val:
            raise UserError("the best checkpoints are chosen by evaluation: pass data.val=DATASET")
        self.recipe = recipe
        self.folder = recipe.run.dir
        self.assets = self.folder / ASSETS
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
        """Check all that can be checked without a model, and return DeepSpeed's config for `world` ranks."""
        mixture = Mixture(self.recipe, self.train)
        init = self.recipe.init
        config = resolve_deepspeed(self.recipe, world, mixture.total_steps)
        if self.checkpoints():
            return config
        if init.branch:
            state = branch.first_state(branch.find_parent(init.branch), self.recipe, self.identity)
            Mixture(self.recipe, self.train, state.mixture_start).check_new_run(state.step)
        elif init.weights:
            SavedModel.find(init.weights)
        return config

    def checkpoints(self) -> list[Path]:
        """List the run's checkpoints, newest first. Raises UserError if the folder holds anything else."""
        if not (self.folder / RUN_HEADER).is_file():
            for name in (RECIPE, ASSETS, CHECKPOINTS, METRICS):
                if (self.folder / name).exists():
                    raise UserError(
                        f"{self.folder}: is not a run folder, but holds {name}; choose another run.dir"
                    )
            return []
        self._header()  # A damaged or newer one is refused.
        found = saved_checkpoints(self.folder / CHECKPOINTS)[::-1]
        for path in found:
            with suppress(DamagedHeader):
                self._check_same_run(SavedModel.open(path).header["identity"])
                break
        return found

    def _check_same_run(self, saved: dict[str, Any]) -> None:
        """Raise a UserError with the changed keys and a remedy, if a saved identity is not this run's."""
        changed = recipe_changes.changes(saved, self.identity)
        if not changed:
            return
        if "train.micro_batch" in changed and not self.recipe.data.lanes:
            changed.pop("data.lanes", None)  # Its default follows the micro-batch.
        folder = shlex.quote(str(self.folder))
        fixed = [key for key in changed if key in branch.FIXED_KEYS or key.startswith("init.")]
        if fixed:
            remedy = (
                f"Choose another run.dir. To start it from this run's weights, add init.weights={folder}\n"
                f"(`ds-train branch` keeps the optimizer too, but not if {' or '.join(fixed)} changes.)"
            )
        else:
            keys = " ".join(self._override(key, now) for key, (_, now) in changed.items())
            remedy = f"To go on with these changes, branch:\n  ds-train branch {folder} NEW_RUN {keys}"
        table = recipe_changes.table(changed, "saved run", "this command")
        raise UserError(f"{self.folder} holds a different run:\n{table}\n{remedy}")

    def _override(self, key: str, value: Any) -> str:
        """Write a changed key as a KEY=VALUE argument for a shell."""
        if key.startswith("data.train "):
            key = "data.train"
            value = self.recipe.model_dump(mode="json", exclude_none=True)["data"]["train"]
        return shlex.quote(f"{key}={value if isinstance(value, str) else json.dumps(value)}")

    def prepare(
        self, state: RunState, resumes: bool, write_assets: Callable[[Path], None], source: dict[str, str]
    ) -> None:
        """Write the folder's files for a job, on one rank. What they would replace moves to `earlier/`.

        Args:
            state: The run's state at the job's start.
            resumes: Whether the job starts from one of this run's checkpoints.
            write_assets: Creates a folder with the job's assets.
            source: A hash of each of the task's files.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        forget_ending(self.folder)
        scratch = self.folder / _NEW_ASSETS
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            write_assets(scratch)  # A mistake in a task's keys often shows here, before anything has changed.
            self._keep_earlier_records(scratch, resumes=resumes)
            self._record_job(state, source, resumes=resumes)
            write_atomically(self.folder / RECIPE, dump_recipe(self.recipe))
            self.assets.mkdir(exist_ok=True)
            for path in _files_in(scratch):
                target = self.assets / path.relative_to(scratch)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _keep_earlier_records(self, new_assets: Path, *, resumes: bool) -> None:
        """Move whatever this job would replace to the folder of the job before it."""
        kept = self._job_folder(len(earlier_jobs(self._header())))
        metrics = self.folder / METRICS
        starts_over = not resumes and metrics.is_file() and metrics.stat().st_size > 0
        recipe = self.folder / RECIPE
        if recipe.is_file() and (starts_over or recipe.read_bytes() != dump_recipe(self.recipe).encode()):
            kept.mkdir(parents=True, exist_ok=True)
            copy_recipe(recipe, kept / RECIPE)
        for path in _files_in(self.assets):
            name = path.relative_to(self.assets)
            if (new_assets / name).is_file():
                is_in_the_way = not filecmp.cmp(path, new_assets / name, shallow=False)
            else:
                is_in_the_way = not resumes  # It may describe another model.
            if is_in_the_way:
                _move(path, kept / ASSETS / name)
        if starts_over:
            log.info("%s has no checkpoint, so it starts again; its records move to %s", self.folder, kept)
            for record in reversed(_RECORDS):  # The metrics go last, so that a kill leaves them as a sign.
                if (self.folder / record).exists():
                    _move(self.folder / record, kept / record)

    def _record_job(self, state: RunState, source: dict[str, str], *, resumes: bool) -> None:
        """Add this job to run.json, and warn if the task's source has changed since the last one."""
        jobs = earlier_jobs(self._header())
        changed = changed_files(jobs, source, state.step) if resumes else []
        if changed:
            log.warning("the task's source has changed since step %d: %s", state.step, ", ".join(changed))
        job = describe_job(self.id if resumes else uuid.uuid4().hex[:12], state.step, source)
        header = {
            "format": FORMAT,
            "version": VERSION,
            "id": job["run"],
            "parent": state.parent,
            "packages": job["packages"],
            "jobs": [*jobs, job],
        }
        write_atomically(self.folder / RUN_HEADER, json.dumps(hide_all(header), indent=1) + "\n")

    def _header(self) -> dict[str, Any]:
        """Read run.json, which grows with every job. A new run has none yet."""
        path = self.folder / RUN_HEADER
        if not path.is_file():
            return {}
        header = read_record(path)
        check_format(header, FORMAT, VERSION, path)
        return header

    def _job_folder(self, number: int) -> Path:
        return self.folder / EARLIER / f"job-{number}"

    @property
    def earlier_job(self) -> Path:
        """The folder for what the job before this one wrote. Use it after `prepare`, and create it first."""
        return self._job_folder(len(earlier_jobs(self._header())) - 1)

    @property
    def id(self) -> str:
        """The run's random identifier, which changes when it starts from the beginning."""
        return self._header()["id"]


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() or path.is_symlink())


def _move(path: Path, target: Path) -> None:
    """Move a file or folder, under a longer name if `target` is taken."""
    target.parent.mkdir(parents=True, exist_ok=True)
    while target.exists():
        target = target.with_name(f"{target.name}-again")
    path.rename(target)
