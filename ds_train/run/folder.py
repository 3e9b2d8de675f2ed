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
from data_tools.storage.overlap import lies_in
from data_tools.storage.remote import WEB
from data_tools.util.files import check_format, write_atomically
from ds_train.checkpoint.header import ASSETS, RECIPE, RUN_HEADER, DamagedHeader, read_record
from ds_train.checkpoint.remote.files import RemotePath
from ds_train.checkpoint.remote.run_copy import METRICS, RunCopy
from ds_train.checkpoint.saved import CHECKPOINTS, SavedModel, saved_checkpoints
from ds_train.checkpoint.saved_secrets import copy_recipe
from ds_train.config import DatasetEntry, Recipe
from ds_train.data.mixture import Mixture
from ds_train.recipe.loading import dump_recipe, run_identity
from ds_train.run import branch, recipe_changes
from ds_train.run.job_records import changed_files, describe_job, earlier_jobs, job_of_step
from ds_train.run.state import RunState
from ds_train.util.ending import forget_ending
from ds_train.zero.ds_config import resolve_deepspeed

log = logging.getLogger(__name__)

PREVIEWS = "previews"
PROFILES = "profiles"
PROGRESS = ".progress.json"
FORMAT = "ds-train run"
VERSION = 1
# What later jobs would have replaced, in a folder for each job.
EARLIER = "earlier"
# A job that starts from the beginning writes these anew.
JOB_OUTPUTS = (METRICS, PREVIEWS, PROFILES, "tensorboard")
# What a job fetches from a store. The next save removes it.
DOWNLOADS = ".downloads"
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
        copy: The run's copy at `checkpoint.upload`, if that is set.
        identity: The keys that fix the loss curve. A job resumes only a run that has the same ones.
    """

    def __init__(self, recipe: Recipe) -> None:
        if not recipe.data.train:
            raise UserError("no training data: pass data.train=DATASET (see `ds-shard pack` and `generate`)")
        if (recipe.checkpoint.keep_lowest or recipe.checkpoint.keep_highest) and not recipe.data.val:
            raise UserError("the best checkpoints are chosen by evaluation: pass data.val=DATASET")
        if (recipe.eval.at_start or recipe.eval.early_stopping.metric) and not recipe.data.val:
            raise UserError(
                "eval.at_start and early stopping need data to evaluate on: pass data.val=DATASET"
            )
        self.recipe = recipe
        self._given_recipe = recipe  # A job replaces `init.weights` with the checkpoint that it has found.
        self.copy = _copy_of(recipe)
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

    def check(self, world: int, *, fresh: bool = False) -> dict[str, Any]:
        """Check all that can be checked without a model, and return DeepSpeed's config for `world` ranks.

        Args:
            fresh: Whether any run that is in the folder will be set aside.
        """
        mixture = Mixture(self.recipe, self.train)
        init = self.recipe.init
        config = resolve_deepspeed(self.recipe, world, mixture.total_steps)
        # A run that has saved, here or in the store, no longer needs what it started from.
        if not fresh and (self.checkpoints() or self.copy):
            return config
        if init.branch:
            state = branch.first_state(branch.find_parent(init.branch), self.recipe, self.identity)
            Mixture(self.recipe, self.train, state.mixture_start).check_new_run(state.step)
        elif isinstance(init.weights, Path):  # A URL is left to rank 0, which downloads it.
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
        afresh = "To set the saved run aside and start from the beginning, add --fresh."
        raise UserError(f"{self.folder} holds a different run:\n{table}\n{afresh}\n{remedy}")

    def _override(self, key: str, value: Any) -> str:
        """Write a changed key as a KEY=VALUE argument for a shell."""
        if key.startswith("data.train "):
            key = "data.train"
            value = self.recipe.model_dump(mode="json", exclude_none=True)["data"]["train"]
        return shlex.quote(f"{key}={value if isinstance(value, str) else json.dumps(value)}")

    def prepare(
        self,
        state: RunState,
        resumes: bool,
        write_assets: Callable[[Path], None],
        source: dict[str, str],
        device: str = "",
    ) -> None:
        """Write the folder's files for a job, on one rank. What they would replace moves to `earlier/`.

        Args:
            state: The run's state at the job's start.
            resumes: Whether the job starts from one of this run's checkpoints.
            write_assets: Creates a folder with the job's assets.
            source: A hash of each of the task's files.
            device: The model of the job's GPUs, or "cpu".
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        forget_ending(self.folder)
        scratch = self.folder / _NEW_ASSETS
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            write_assets(scratch)  # A mistake in a task's keys often shows here, before anything has changed.
            self._keep_earlier_records(scratch, resumes=resumes)
            self._record_job(state, source, device, resumes=resumes)
            write_atomically(self.folder / RECIPE, dump_recipe(self._given_recipe))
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
        is_changed = recipe.is_file() and recipe.read_bytes() != dump_recipe(self._given_recipe).encode()
        # After --fresh there has been no job, and the recipe is already kept with its own run.
        if earlier_jobs(self._header()) and recipe.is_file() and (starts_over or is_changed):
            kept.mkdir(parents=True, exist_ok=True)
            copy_recipe(recipe, kept / RECIPE)
        for path in _files_in(self.assets):
            name = path.relative_to(self.assets)
            if (new_assets / name).is_file():
                is_in_the_way = not filecmp.cmp(path, new_assets / name, shallow=False)
            else:
                is_in_the_way = not resumes  # It may describe another model.
            if is_in_the_way:
                move(path, kept / ASSETS / name)
        if starts_over:
            log.info("%s has no checkpoint, so it starts again; its records move to %s", self.folder, kept)
            for record in reversed(JOB_OUTPUTS):  # The metrics go last, so that a kill leaves them as a sign.
                if (self.folder / record).exists():
                    move(self.folder / record, kept / record)

    def _record_job(self, state: RunState, source: dict[str, str], device: str, *, resumes: bool) -> None:
        """Add this job to run.json, and warn if the task's source or the device is not the last one's."""
        jobs = earlier_jobs(self._header())
        changed = changed_files(jobs, source, state.step) if resumes else []
        if changed:
            log.warning("the task's source has changed since step %d: %s", state.step, ", ".join(changed))
        last_device = job_of_step(jobs, state.step).get("device")
        if resumes and device and last_device and device != last_device:
            log.warning(
                "step %d was trained on %s, and this job has %s. Another kind of device has other kernels "
                "and dropout masks, so the losses will not be those of an uninterrupted run to the bit",
                state.step,
                last_device,
                device,
            )
        job = describe_job(self.id if resumes else uuid.uuid4().hex[:12], state.step, source, device)
        header = {
            "format": FORMAT,
            "version": VERSION,
            "id": job["run"],
            "parent": state.parent,
            "packages": job["packages"],
            "jobs": [*jobs, job],
        }
        write_atomically(self.folder / RUN_HEADER, json.dumps(hide_all(header), indent=1) + "\n")

    def replace_records(self, files: list[Path]) -> None:
        """Move in a run.json, recipe and metrics from the run's copy. This folder's own go to `earlier/`."""
        kept = self._job_folder(len(earlier_jobs(self._header())))
        for file in files:
            own = self.folder / file.name
            if own.is_file() and not filecmp.cmp(own, file, shallow=False):
                # A copy, as a folder that lacks its run.json would no longer be a run's.
                move(Path(shutil.copy(own, file.with_name("replaced"))), kept / file.name)
            file.replace(own)

    def forget_jobs(self) -> None:
        """Leave run.json with no jobs and a new id, once the run's files have been moved elsewhere."""
        header = {"format": FORMAT, "version": VERSION, "id": uuid.uuid4().hex[:12], "jobs": []}
        write_atomically(self.folder / RUN_HEADER, json.dumps(header, indent=1) + "\n")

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


def _copy_of(recipe: Recipe) -> RunCopy | None:
    """Address the run's copy at `checkpoint.upload`, and refuse a place that cannot hold one."""
    place = recipe.checkpoint.upload
    if not place:
        return None
    if isinstance(place, Path) and lies_in(place, recipe.run.dir):
        raise UserError(f"checkpoint.upload is {place}, which is in run.dir; name a store or another disk")
    url = RemotePath.of(place, recipe.data.remote.options)
    if url.protocol in WEB:
        raise UserError(f"checkpoint.upload is {url}, but a web server cannot be written to; name a store")
    return RunCopy(url)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() or path.is_symlink())


def move(path: Path, target: Path) -> None:
    """Move a file or folder, under a longer name if `target` is taken."""
    target.parent.mkdir(parents=True, exist_ok=True)
    while target.exists():
        target = target.with_name(f"{target.name}-again")
    path.rename(target)
