"""Find where a job starts, and restore that on any layout."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from ds_train.checkpoint.header import DamagedHeader, copy_assets
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.store import Store
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.assets import write_assets
from ds_train.run import branch, recipe_changes
from ds_train.run.folder import Run
from ds_train.run.job_records import task_source
from ds_train.run.state import RunState
from ds_train.task import Engine
from ds_train.tensors import checksums

log = logging.getLogger(__name__)


@dataclass
class Start:
    """The state and the files that a job starts from."""

    state: RunState
    saved: SavedModel | None = None
    # Whether `saved` is one of this run's checkpoints, and not its parent's.
    resumes: bool = False
    # What `init.weights` names, for a job without a checkpoint.
    first_weights: SavedModel | None = None

    @property
    def is_finished(self) -> bool:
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
        run.prepare(start.state, start.resumes, make_assets, task_source(recipe.task, engine_type))

    ranks.on_rank_zero(prepare)
    run.recipe = recipe  # The saved recipe keeps the path that was given.
    return start


def _new(run: Run, ranks: Ranks) -> Start:
    path = run.recipe.init.weights
    if not path:
        return Start(RunState())
    return Start(RunState(), first_weights=ranks.on_rank_zero(lambda: SavedModel.find(path)))


def _resume(run: Run, ranks: Ranks) -> Start | None:
    damaged: dict[Path, str] = {}
    for path in ranks.on_rank_zero(run.checkpoints):
        if problem := _first_problem(path, ranks):
            damaged[path] = problem
            continue
        saved = SavedModel.open(path)
        state = RunState(**saved.header["state"])
        ranks.on_rank_zero(partial(_tidy, Store(run.folder), damaged, state))
        log.info("resuming from %s", path)
        return Start(state, saved, resumes=True)
    if damaged:
        problems = "".join(f"\n  {problem}" for problem in damaged.values())
        raise UserError(
            f"{run.folder}: no checkpoint is whole:{problems}\nRestore one, or choose another run.dir."
        )
    return None


def _tidy(store: Store, damaged: dict[Path, str], state: RunState) -> None:
    for path, problem in damaged.items():
        log.warning("%s. The checkpoint is set aside as %s", problem, store.set_aside(path).name)
    store.point_to(state.to_json())  # A kill may have come between a checkpoint and its `latest` file.


def _branch(run: Run, ranks: Ranks) -> Start | None:
    if not (path := run.recipe.init.branch):
        return None
    parent = ranks.on_rank_zero(lambda: branch.find_parent(path))
    state = branch.first_state(parent, run.recipe, run.identity)
    if problem := _first_problem(parent.path, ranks):
        raise UserError(f"{problem}; branch from another checkpoint")
    changed = (state.parent or {})["changes"]
    table = f":\n{recipe_changes.table(changed, 'parent', 'branch')}" if changed else ", with no changes"
    log.info("branching from %s%s", parent.path, table)
    return Start(state, parent)


def _first_problem(path: Path, ranks: Ranks) -> str | None:
    """The ranks share the reading, so that every byte is checked once."""
    try:
        listed = SavedModel.open(path).header.get("files", {})
        problems = []
        for name in list(listed)[ranks.rank :: ranks.world]:
            problems.append(checksums.problem(path / name, listed[name]))
            ranks.heartbeat.beat()
    except DamagedHeader as error:
        problems = [str(error)]
    return min((problem for part in ranks.gather(problems) for problem in part if problem), default=None)
