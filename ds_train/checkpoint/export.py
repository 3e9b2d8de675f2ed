"""Write a model's weights whole, a chunk at a time, with what is needed to load them."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from data_tools.errors import UserError
from data_tools.files import naming, new_file, new_folder, parse_json, read_settings
from ds_train.checkpoint import header
from ds_train.checkpoint.formats import weight_files
from ds_train.checkpoint.formats.checks import Meanwhile
from ds_train.checkpoint.formats.safetensors_file import write_safetensors
from ds_train.checkpoint.formats.torch_writer import write_torch_file
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.verify import require_sound
from ds_train.checkpoint.zero.files import holds_zero_files
from ds_train.floats import PRECISIONS, name_of
from ds_train.tensors import StoredTensor, matches

# What the transformers Trainer saves beside a checkpoint, and from_pretrained needs beside the weights.
_COMPANIONS = (
    "*config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
)


@dataclass(frozen=True)
class ExportOptions:
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    format: Literal["safetensors", "pt"] = "safetensors"
    shard_bytes: int = 4 << 30
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    strip_prefixes: Sequence[str] = ()
    overwrite: bool = False


def export(saved: SavedModel, out: Path, options: ExportOptions) -> None:
    """`out` is a folder, unless it is named like a weights file."""
    require_sound(saved)
    checks = Meanwhile()
    tensors = prepare(saved.weights(checks), options)
    suffix = out.suffix.lower()
    if suffix in (".safetensors", ".pt", ".pth", ".bin"):
        with new_file(out, options.overwrite) as scratch:
            (write_safetensors if suffix == ".safetensors" else write_torch_file)(scratch, tensors)
            checks.wait()
        return
    with new_export(out, options) as scratch:
        if saved.has_recipe:
            header.copy_description(saved.path, scratch)
        else:
            _copy_companions(saved.path, scratch, PRECISIONS[options.dtype])
        write_weights(scratch, tensors, options, step=saved.header.get("step"))
        checks.wait()


def new_export(out: Path, options: ExportOptions) -> AbstractContextManager[Path]:
    if out.is_dir() and holds_zero_files(out):
        raise UserError(f"{out}: is a checkpoint; name a new folder for the export")
    return new_folder(out, header.HEADER, options.overwrite)


def prepare(tensors: Mapping[str, StoredTensor], options: ExportOptions) -> dict[str, StoredTensor]:
    """Filter by the stored names, then rename and convert."""
    for flag, patterns in (("--include", options.include), ("--exclude", options.exclude)):
        if unused := [one for one in patterns if not any(matches(name, [one]) for name in tensors)]:
            raise UserError(f"{flag} {unused[0]!r} matches no tensor; `ds-ckpt info --tensors` lists them")
    names = {
        name: name
        for name in tensors
        if matches(name, options.include or ["*"]) and not matches(name, options.exclude)
    }
    if not names:
        raise UserError("--include and --exclude leave no tensor")
    for prefix in options.strip_prefixes:
        names = _strip(names, f"{prefix.rstrip('.')}.")
    # In reverse, so that a tied tensor is converted once, under its first name.
    converted = {tensors[old]: _convert(old, tensors[old], options.dtype) for old in reversed(names.values())}
    return {name: converted[tensors[old]] for name, old in names.items()}


def _strip(names: Mapping[str, str], prefix: str) -> dict[str, str]:
    if not any(name.startswith(prefix) for name in names):
        raise UserError(f"--strip-prefix: no tensor's name starts with {prefix!r}")
    stripped: dict[str, str] = {}
    for name, old in names.items():
        if (other := stripped.setdefault(name.removeprefix(prefix), old)) != old:
            raise UserError(f"--strip-prefix gives {other} and {old} the same name; --exclude one of them")
    return stripped


def _convert(name: str, tensor: StoredTensor, dtype: str) -> StoredTensor:
    if not tensor.is_float:
        return tensor
    converted = tensor.astype(PRECISIONS[dtype])

    def stretches(start: int, stop: int) -> Iterator[np.ndarray]:
        try:
            yield from converted.stretches(start, stop)
        except FloatingPointError:
            raise UserError(f"{name} has values too large for {dtype}; choose another --dtype") from None

    return StoredTensor(tensor.shape, converted.dtype, stretches)


def write_weights(
    folder: Path, tensors: dict[str, StoredTensor], options: ExportOptions, **facts: Any
) -> None:
    """The header comes last, and covers whatever else the folder holds."""
    if options.format == "pt":
        checksums = {weight_files.STATE_DICT: write_torch_file(folder / weight_files.STATE_DICT, tensors)}
    else:
        shards = _split(tensors, options.shard_bytes)
        checksums = {name: write_safetensors(folder / name, shard) for name, shard in shards.items()}
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
                "weight_map": {name: file for file, shard in shards.items() for name in shard},
            }
            _write_json(folder / weight_files.INDEX, index)
    header.write_header(
        folder, header.EXPORT_FORMAT, {**facts, "files": header.list_files(folder, checksums)}, durable=False
    )


def _split(tensors: Mapping[str, StoredTensor], limit: int) -> dict[str, dict[str, StoredTensor]]:
    shards: list[dict[str, StoredTensor]] = []
    size = 0
    for name, tensor in tensors.items():
        if not shards or size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {weight_files.SAFETENSORS: shards[0]}
    return {f"model-{at:05d}-of-{len(shards):05d}.safetensors": shard for at, shard in enumerate(shards, 1)}


def _copy_companions(source: Path, folder: Path, dtype: np.dtype) -> None:
    home = next((place for place in (source, source.parent) if (place / "config.json").is_file()), None)
    if home is None or "model_type" not in (config := read_settings(home / "config.json", _parse_leniently)):
        return
    for path in {path for pattern in _COMPANIONS for path in home.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
    # from_pretrained would otherwise round the export to the type that the model was trained in.
    _write_json(
        folder / "config.json",
        config | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, name_of(dtype)),
    )


def _parse_leniently(text: str, path: Path) -> Any:
    """Any program may keep a config.json of its own beside its checkpoints."""
    try:
        content = parse_json(text, path)
    except UserError:
        return {}
    return content if isinstance(content, dict) else {}


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    with naming(path):
        path.write_text(json.dumps(content, indent=2) + "\n")
