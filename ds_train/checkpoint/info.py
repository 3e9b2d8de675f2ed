"""The facts of a checkpoint or export, found without reading its tensors."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from data_tools.errors import UserError
from ds_train.checkpoint.saved import SavedModel, saved_checkpoints
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.tensors.floats import PRECISIONS, name_of
from ds_train.tensors.formats.checks import never
from ds_train.tensors.stored import StoredTensor


def describe(saved: SavedModel, with_tensors: bool) -> dict[str, Any]:
    checkpoint = ZeroCheckpoint(saved.path, never) if saved.is_checkpoint else None
    weights = checkpoint.weights if checkpoint else saved.weights()
    files = (
        [saved.path] if saved.path.is_file() else [path for path in saved.path.rglob("*") if path.is_file()]
    )
    facts = {
        "path": str(saved.path),
        "format": saved.header.get("format", "DeepSpeed checkpoint" if checkpoint else "weights"),
        "version": saved.header.get("version"),
        "step": saved.header.get("step", checkpoint and checkpoint.model.get("global_steps")),
        "bytes": sum(path.stat().st_size for path in files),
        "tensors": len(weights),
        "values": _values(weights.values()),
        "types": dict(Counter(name_of(tensor.dtype) for tensor in weights.values())),
        **(_layout(checkpoint) if checkpoint else {}),
        **(_run(saved) if checkpoint and saved.header else {}),
    }
    if with_tensors:
        facts["shapes"] = {
            name: f"{name_of(tensor.dtype)} {list(tensor.shape)}" for name, tensor in weights.items()
        }
    return {key: value for key, value in facts.items() if value not in (None, {}, [])}


def _values(tensors: Iterable[StoredTensor]) -> int:
    return sum(tensor.size for tensor in set(tensors))


def _layout(checkpoint: ZeroCheckpoint) -> dict[str, Any]:
    optimizer: Any
    try:
        optimizer = {f"group {at}": _group(checkpoint, at) for at in range(len(checkpoint.groups))}
    except UserError as error:
        optimizer = str(error).removeprefix(f"{checkpoint.folder}: ")
    precision = {dtype: name for name, dtype in PRECISIONS.items()}.get(
        checkpoint.dtype, name_of(checkpoint.dtype)
    )
    return {
        "deepspeed": str(checkpoint.model.get("ds_version")),
        "stage": checkpoint.stage,
        "ranks": checkpoint.world,
        "precision": precision,
        "buffers": len(checkpoint.buffers),
        "tied": checkpoint.ties,
        "optimizer": optimizer,
    }


def _group(checkpoint: ZeroCheckpoint, at: int) -> str:
    states = checkpoint.groups[at].parameters
    size = _values(checkpoint.weights[name] for name in states)
    moments = dict.fromkeys(key for state in states.values() for key in state.moments)
    step = max((state.step for state in states.values()), default=0)
    return ", ".join([f"{size:,} values at step {step}", *moments])


def _run(saved: SavedModel) -> dict[str, Any]:
    return {
        "task": saved.header["identity"].get("task"),
        "parent": saved.header["state"].get("parent"),
        "best": saved.header["state"].get("best"),
        "checkpoints": [path.name for path in saved_checkpoints(saved.path.parent)],
    }
