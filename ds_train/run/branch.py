"""Start a run from another's checkpoint, with its optimizer and its place in the data, under a new recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from ds_train.checkpoint.header import RECIPE
from ds_train.checkpoint.saved import CHECKPOINTS, SavedModel, require_local, saved_checkpoints
from ds_train.config import Recipe, step_range
from ds_train.recipe.loading import load_recipe
from ds_train.run import recipe_changes
from ds_train.run.state import RunState

# These decide which samples a position in the data stands for.
FIXED_KEYS = ("task", "run.seed")
# With others of these, the rest of the epoch is cut into batches anew.
_BATCH_KEYS = ("train.global_batch", "data.lanes")
# With LoRA, these decide what trains in full. An export for peft holds only what the last checkpoint trains.
_FULL_TRAINING_KEYS = ("lora.train", "train.freeze", "init.replace")
_MIXTURE_KEYS = ("data.mix", "data.train (content)", "data.train (weights)", "data.train (repeats)")

# A live run does not prune a checkpoint while it is open, and every rank has yet to read its recipe.
_open_parents: list[SavedModel] = []


def training_arguments(parent: Path, out: Path, recipe: str | None, overrides: Sequence[str]) -> list[str]:
    """Turn the arguments of `ds-train branch` into those of `ds-train train`.

    A branch that has saved a checkpoint no longer needs its parent.

    Args:
        parent: The checkpoint to start from, or its run.
        out: The new run's folder.
        recipe: A recipe to use in place of the parent's.
        overrides: The user's KEY=VALUE arguments.

    Returns:
        The recipe, followed by its overrides.
    """
    require_local(parent, "a branch starts from a disk. `ds-ckpt info URL` downloads it, and says where to")
    require_local(out, "name a folder, and add checkpoint.upload=URL")
    base = out / RECIPE if saved_checkpoints(out / CHECKPOINTS) else _open_parent(parent, out).recipe
    named = [override for override in overrides if override.startswith("task=")]
    source = recipe or str(base)
    # This imports its task, which the parent's recipe may then name too.
    own = load_recipe(source, ["data.lanes=null", *overrides])
    before = load_recipe(base, named)
    # Lanes fix the order of samples, and would otherwise follow the micro-batch.
    lanes = before.lanes if own.train.global_batch == before.train.global_batch else "null"
    inherited = [f"data.lanes={lanes}", "run.stop_after=null"]
    return [source, *inherited, *overrides, f"init.branch={parent}", f"run.dir={out}"]


def _open_parent(path: Path, out: Path) -> SavedModel:
    """Find the parent checkpoint, and keep it open until this command ends."""
    parent = find_parent(path)
    home = parent.path.resolve()
    if home.parent.name == CHECKPOINTS:
        home = home.parent
    if out.resolve().is_relative_to(home):
        raise UserError(f"{out}: is inside {home}, which the branch starts from; name a folder elsewhere")
    _open_parents.append(parent)
    return parent


def find_parent(path: Path) -> SavedModel:
    """Find the checkpoint to branch from, or raise UserError if ds-train did not save it."""
    parent = SavedModel.find(path)
    if not (parent.header and parent.is_checkpoint):
        raise UserError(
            f"{parent.path}: only a ds-train checkpoint has the data position that a branch keeps. "
            f"To start from these weights alone, train with init.weights={path}"
        )
    return parent


def first_state(parent: SavedModel, recipe: Recipe, own_identity: Mapping[str, Any]) -> RunState:
    """Return the state with which a branch starts: its parent's, with a record of what changed.

    Args:
        parent: The checkpoint to branch from.
        recipe: The branch's recipe.
        own_identity: The branch's `Run.identity`.

    Raises:
        UserError: The changes would lose the parent's place in the data.
    """
    header = parent.header
    state = RunState(**header["state"])
    changed = recipe_changes.changes(header["identity"], own_identity)
    changed.pop("init.branch", None)
    fixed = {key: changed[key] for key in FIXED_KEYS if key in changed}
    if fixed:
        raise UserError(
            f"a branch keeps its parent's place in the data, which these keys would lose:\n"
            f"{recipe_changes.table(fixed, 'parent', 'branch')}\n"
            f"To start from its weights alone, train with init.weights={parent.path}"
        )
    retrained = {key: changed[key] for key in _FULL_TRAINING_KEYS if key in changed}
    if retrained and recipe.active_lora:
        raise UserError(
            f"a branch with LoRA trains the same modules as its parent, which these keys would change:\n"
            f"{recipe_changes.table(retrained, 'parent', 'branch')}\n"
            f"To start from its weights alone, train with init.weights={parent.path}"
        )
    for skipped in set(recipe.train.skip) - set(header["identity"].get("train.skip", ())):
        if step_range(skipped).start <= state.step:
            raise UserError(
                f"train.skip={skipped}, but {parent.path} has already trained on step "
                f"{step_range(skipped).start}; branch from an earlier checkpoint"
            )
    state = replace(state, mixture_start=_mixture_start(header, changed))
    if changed or state.stopped_early:
        state = replace(state, plateau={}, stopped_early=None)
    lineage = {
        "checkpoint": str(parent.path.absolute()),
        "run": header["run"],
        "step": state.step,
        "changes": {key: list(values) for key, values in changed.items()},
    }
    return replace(state, parent=lineage, best={}, kept_steps=[], owes_evaluation=False, nonfinite_in_a_row=0)


def _mixture_start(header: Mapping[str, Any], changed: recipe_changes.Changes) -> dict[str, Any] | None:
    """Return the parent's `mixture_start`, with any change of the mixture or the batch that is made now."""
    start = header["state"].get("mixture_start")
    if changed.keys() & _MIXTURE_KEYS:
        start = {**(start or {}), "step": header["step"], "taken": header["stream_steps"]}
    if changed.keys() & _BATCH_KEYS:
        identity = header["identity"]
        change = {
            "step": header["step"],
            "taken": header["stream_steps"],
            "global_batch": identity["train.global_batch"],
            "micro_batch": identity["train.micro_batch"],
            "lanes": identity["data.lanes"],
        }
        start = start or {"step": 0, "taken": {}}
        start = {**start, "batch_changes": [*start.get("batch_changes", []), change]}
    return start
