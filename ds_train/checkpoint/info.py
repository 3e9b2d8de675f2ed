"""Describe a checkpoint or export for `ds-ckpt info`, without reading its tensors."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from data_tools.errors import UserError
from data_tools.util.tensor_types import name_of
from ds_train.checkpoint.saved import SavedModel, saved_checkpoints
from ds_train.checkpoint.zero.frozen import FROZEN_FOLDER
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.tensors.floats import PRECISIONS
from ds_train.tensors.formats.checks import never
from ds_train.tensors.stored import StoredTensor


def describe(saved: SavedModel, *, with_tensors: bool) -> dict[str, Any]:
    """Return a model's facts by name, leaving out those that do not apply to it.

    Args:
        saved: The model.
        with_tensors: Whether to add each tensor's dtype and shape.
    """
    checkpoint = ZeroCheckpoint(saved.path, never) if saved.is_checkpoint else None
    weights = checkpoint.weights if checkpoint else saved.weights()
    files = [path for path in (saved.path, *saved.path.rglob("*")) if path.is_file()]
    facts = {
        "path": str(saved.path),
        "format": saved.header.get("format", "DeepSpeed checkpoint" if checkpoint else "weights"),
        "version": saved.header.get("version"),
        "step": saved.header.get("step", checkpoint and checkpoint.model.get("global_steps")),
        "ema": saved.header.get("ema"),
        "mean_of_steps": saved.header.get("mean_of_steps"),
        "bytes": sum(path.stat().st_size for path in files),
        "tensors": len(weights),
        "values": _count_values(weights.values()),
        "types": dict(Counter(name_of(tensor.dtype) for tensor in weights.values())),
        **(_describe_layout(checkpoint) if checkpoint else {}),
        **(_describe_run(saved) if checkpoint and saved.header else {}),
    }
    if with_tensors:
        facts["shapes"] = {
            name: f"{name_of(tensor.dtype)} {list(tensor.shape)}" for name, tensor in weights.items()
        }
    return {key: value for key, value in facts.items() if value not in (None, {}, [])}


def _count_values(tensors: Iterable[StoredTensor]) -> int:
    """Count the elements of these tensors, taking tied ones once."""
    return sum(tensor.size for tensor in set(tensors))


def _describe_layout(checkpoint: ZeroCheckpoint) -> dict[str, Any]:
    """Return a checkpoint's ZeRO stage, world size, precision and optimizer groups."""
    optimizer: Any
    try:
        optimizer = {
            f"group {index}": _describe_group(checkpoint, index) for index in range(len(checkpoint.groups))
        }
    except UserError as error:
        optimizer = str(error).removeprefix(f"{checkpoint.folder}: ")
    precisions = {dtype: name for name, dtype in PRECISIONS.items()}
    return {
        "deepspeed": str(checkpoint.model.get("ds_version")),
        "stage": checkpoint.stage,
        "ranks": checkpoint.world,
        "precision": precisions.get(checkpoint.dtype, name_of(checkpoint.dtype)),
        "buffers": len(checkpoint.buffers),
        "tied": checkpoint.ties,
        "frozen": _describe_frozen(checkpoint),
        "optimizer": optimizer,
    }


def _describe_frozen(checkpoint: ZeroCheckpoint) -> str | None:
    """Summarise the frozen parameters that the run stores once, if there are any."""
    if not checkpoint.frozen_index:
        return None
    values = sum(map(math.prod, checkpoint.frozen_index["shapes"].values()))
    return f"{values:,} values in {FROZEN_FOLDER}/, stored once per run"


def _describe_group(checkpoint: ZeroCheckpoint, index: int) -> str:
    """Summarise one optimizer group: its size, its step count and the names of its moments."""
    states = checkpoint.groups[index].parameters
    size = _count_values(checkpoint.weights[name] for name in states)
    moments = dict.fromkeys(key for state in states.values() for key in state.moments)
    step = max((state.step for state in states.values()), default=0)
    return ", ".join([f"{size:,} values at step {step}", *moments])


def _describe_run(saved: SavedModel) -> dict[str, Any]:
    """Return what a checkpoint's header says about its run."""
    return {
        "task": saved.header["identity"].get("task"),
        "parent": saved.header["state"].get("parent"),
        "best": saved.header["state"].get("best"),
        "checkpoints": [path.name for path in saved_checkpoints(saved.path.parent)],
    }
