"""Choose the checkpoint that a job starts from, and load it on whatever layout the job has."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from data_tools.errors import UserError
from ds_train.checkpoint.header import DamagedHeader, copy_assets
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.store import Store
from ds_train.checkpoint.zero.on_demand import OnDemandCheckpoint
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.shared_folder import wait_until_visible
from ds_train.modeling.assets import write_assets
from ds_train.modeling.first_weights import first_model, restored_model
from ds_train.run import branch, recipe_changes
from ds_train.run.folder import Run
from ds_train.run.job_records import task_source
from ds_train.run.state import RunState
from ds_train.task import Engine
from ds_train.training.checking import first_problem, open_on_rank_zero
from ds_train.zero.engine import ZeroEngine

log = logging.getLogger(__name__)


@dataclass
class Start:
    """The state and the files that a job starts from.

    Attributes:
        saved: The checkpoint to go on from, if there is one.
        resumes: Whether `saved` is one of this run's checkpoints, and not its parent's.
        first_weights: What `init.weights` names, for a job without a checkpoint.
    """

    state: RunState
    saved: SavedModel | None = None
    resumes: bool = False
    first_weights: SavedModel | None = None

    @property
    def is_finished(self) -> bool:
        """Whether the run has nothing left to do."""
        total = self.saved.header.get("total_steps") if self.saved and self.resumes else None
        return self.state.step == total and not self.state.owes_evaluation

    def release(self) -> None:
        """Let another run prune the checkpoint that this job has been loaded from."""
        self.saved = self.saved and replace(self.saved, hold=None)
        self.first_weights = None


def begin(run: Run, engine_type: type[Engine[Any]], ranks: Ranks) -> Start:
    """Choose the checkpoint to start from, if any, and bring the run folder in line with it."""
    start = _resume(run, ranks) or _branch(run, ranks) or _new(run, ranks)
    # Every rank must read the same checkpoint, though a live run keeps saving newer ones.
    recipe = run.recipe
    if start.first_weights:
        init = recipe.init.model_copy(update={"weights": start.first_weights.path})
        recipe = recipe.model_copy(update={"init": init})

    def make_assets(folder: Path) -> None:
        if start.saved:
            copy_assets(start.saved.assets, folder)
        else:
            write_assets(engine_type, recipe, run.train.values(), folder)

    def prepare() -> None:
        Store(run.folder).clear_scratch()
        device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
        run.prepare(start.state, start.resumes, make_assets, task_source(recipe.task, engine_type), device)

    ranks.on_rank_zero(prepare)
    wait_until_visible(run.assets)
    run.recipe = recipe  # The saved recipe keeps the path that was given.
    return start


def load_model(engine: Engine[Any], start: Start, ranks: Ranks, total_steps: int) -> ZeroEngine:
    """Build the DeepSpeed engine, and fill it from the checkpoint or with first weights.

    Shapes are checked first, so that a wrong file fails before any memory is allocated.
    """
    log.info("building the model")
    if not start.saved:
        first = first_model(engine)
        with first.showing_progress():
            return ZeroEngine(engine, first, ranks, total_steps)
    checkpoint = OnDemandCheckpoint(start.saved.path)  # `begin` has checked its files.
    first = restored_model(engine, checkpoint.weights, checkpoint.folder)
    with first.showing_progress():
        zero = ZeroEngine(engine, first, ranks, total_steps, checkpoint.weights)
    zero.load_optimizer(checkpoint.optimizer, start.state.loss_scaler, start.state.step)
    if checkpoint.frozen_index:
        zero.frozen.reuse(checkpoint.frozen_index, checkpoint.folder, start.saved.header["files"])
    return zero


def _new(run: Run, ranks: Ranks) -> Start:
    path = run.recipe.init.weights
    return Start(
        RunState(), first_weights=ranks.on_rank_zero(lambda: SavedModel.find(path)) if path else None
    )


def _resume(run: Run, ranks: Ranks) -> Start | None:
    """Start from the run's newest sound checkpoint, if it has any."""
    damaged: dict[Path, str] = {}
    for path in ranks.on_rank_zero(run.checkpoints):
        saved = _open_and_check(path, ranks)
        if isinstance(saved, str) and ranks.on_rank_zero(partial(_mend_assets, Store(run.folder), path)):
            saved = _open_and_check(path, ranks)
        if isinstance(saved, str):
            damaged[path] = saved
            continue
        state = RunState(**saved.header["state"])
        ranks.on_rank_zero(partial(_set_aside, Store(run.folder), damaged, state))
        log.info("resuming from %s", path)
        return Start(state, saved, resumes=True)
    if damaged:
        problems = "".join(f"\n  {problem}" for problem in damaged.values())
        raise UserError(
            f"{run.folder}: no checkpoint is whole:{problems}\nRestore one, or choose another run.dir."
        )
    return None


def _mend_assets(store: Store, checkpoint: Path) -> list[Path]:
    """Repair the assets that a checkpoint shares with others, and log and return each that was damaged."""
    mended = store.mend_assets(checkpoint)
    for path in mended:
        log.warning("%s: was damaged, and has been restored from the run's own assets", path)
    return mended


def _set_aside(store: Store, damaged: dict[Path, str], state: RunState) -> None:
    for path, problem in damaged.items():
        log.warning("%s. The checkpoint is set aside as %s", problem, store.set_aside(path).name)
    store.point_to(state.to_json())  # A kill may have come between a checkpoint and its `latest` file.


def _branch(run: Run, ranks: Ranks) -> Start | None:
    """Start from the checkpoint that `init.branch` names, if it names one."""
    path = run.recipe.init.branch
    if not path:
        return None
    parent = open_on_rank_zero(lambda: branch.find_parent(path), ranks)
    state = branch.first_state(parent, run.recipe, run.identity)
    problem = first_problem(parent, ranks)
    if problem:
        raise UserError(f"{problem}; branch from another checkpoint")
    changed = (state.parent or {})["changes"]
    table = f":\n{recipe_changes.table(changed, 'parent', 'branch')}" if changed else ", with no changes"
    log.info("branching from %s%s", parent.path, table)
    return Start(state, parent)


def _open_and_check(path: Path, ranks: Ranks) -> SavedModel | str:
    """Return one of the run's checkpoints if it is sound, and otherwise what is wrong with it."""
    try:
        saved = open_on_rank_zero(partial(SavedModel.open, path), ranks)
    except DamagedHeader as error:
        return str(error)
    return first_problem(saved, ranks) or saved
