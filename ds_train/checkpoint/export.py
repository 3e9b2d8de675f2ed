"""Export a model's weights as whole tensors, a chunk at a time, with what is needed to load them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import yaml

from data_tools.errors import UserError
from data_tools.util.files import naming, new_file, read_settings
from ds_train.checkpoint import header
from ds_train.checkpoint.adapters import LORA_FACTS, merged_weights, saved_lora
from ds_train.checkpoint.averages import mean_weights, moving_average
from ds_train.checkpoint.outputs import check_place, new_export
from ds_train.checkpoint.peft_files import ADAPTER_CONFIG, as_peft
from ds_train.checkpoint.saved import ADAPTER_WEIGHTS, SavedModel
from ds_train.checkpoint.transformers_files import (
    as_transformers,
    copy_from_trainer,
    copy_tokenizer,
    write_companions,
)
from ds_train.checkpoint.verify import require_sound
from ds_train.tensors.floats import PRECISIONS
from ds_train.tensors.formats import weight_files
from ds_train.tensors.formats.checks import BackgroundChecks
from ds_train.tensors.formats.safetensors_file import write_safetensors
from ds_train.tensors.formats.torch_writer import write_torch_file
from ds_train.tensors.stored import StoredTensor, check_fit, is_extra_state, matches

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


@dataclass(frozen=True)
class ExportOptions:
    """The options of `ds-ckpt export`."""

    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    format: Literal["safetensors", "pt"] = "safetensors"
    # Safetensors of more bytes than this are split into several files.
    shard_bytes: int = 4 << 30
    # Patterns for the names of tensors or modules.
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    strip_prefixes: Sequence[str] = ()
    overwrite: bool = False
    # Whether to take the moving average of the weights, which `optim.ema` keeps.
    ema: bool = False


def export(saved: SavedModel, out: Path, options: ExportOptions) -> None:
    """Write a model's weights to `out`: a folder, unless it is named like a weights file.

    A LoRA run's adapters are merged into the weights.
    """
    check_place(out, saved.path)
    require_sound(saved)
    checks = BackgroundChecks()
    stored = merged_weights(saved, checks, ema=options.ema)
    _write_export(saved, stored, out, options, checks, _facts(saved, options))


def export_mean(models: Sequence[SavedModel], out: Path, options: ExportOptions) -> None:
    """Write the mean of several models' weights as `export` would, with the last one's recipe and assets."""
    for saved in models:
        check_place(out, saved.path)
        require_sound(saved)
    if len(models) < 2:
        raise UserError(
            "name two or more checkpoints, and then the output. A run alone means its latest; "
            "RUN/checkpoints/step-* gives all that it has kept."
        )
    checks = BackgroundChecks()
    weights = [merged_weights(saved, checks) for saved in models]
    shapes = {name: tensor.shape for name, tensor in weights[-1].items() if not is_extra_state(name)}
    for saved, tensors in zip(models, weights, strict=True):
        check_fit(saved.path, tensors, shapes, f"The model is that of {models[-1].path}.")
    facts = _facts(models[-1], options) | {"mean_of_steps": [saved.header.get("step") for saved in models]}
    _write_export(models[-1], mean_weights(weights), out, options, checks, facts)


def _facts(saved: SavedModel, options: ExportOptions) -> dict[str, Any]:
    """Return what an export's header says about where its weights come from."""
    return {"step": saved.header.get("step")} | ({"ema": True} if options.ema else {})


def _write_export(
    saved: SavedModel,
    stored: dict[str, StoredTensor],
    out: Path,
    options: ExportOptions,
    checks: BackgroundChecks,
    facts: dict[str, Any],
) -> None:
    """Write a state dict to `out`, with what describes the model `saved`.

    Args:
        checks: The checks of the files that `stored` is read from. `out` appears only if they pass.
        facts: Entries for the header.
    """
    tensors = prepare(stored, options)
    suffix = out.suffix.lower()
    if suffix in _FILE_SUFFIXES:
        write = write_safetensors if suffix == ".safetensors" else write_torch_file
        with new_file(out, options.overwrite) as scratch:
            write(scratch, tensors)
            checks.wait()
        return
    dtype = PRECISIONS[options.dtype]
    with new_export(out, options.overwrite) as scratch:
        if saved.has_recipe:
            header.copy_description(saved.path, scratch)
            if saved_lora(saved):
                _turn_lora_off(scratch)
            model = as_transformers(saved.assets, stored, tensors)
            if model and options.format == "safetensors":
                write_companions(saved.assets, scratch, model.config, dtype)
                tensors = model.tensors
                facts |= {"prefix": model.prefix, "tied": model.tied}
        else:
            copy_from_trainer(saved.path, scratch, dtype)
        write_weights(scratch, tensors, options, **facts)
        checks.wait()


def _turn_lora_off(folder: Path) -> None:
    """Make an export's recipe and assets describe the model without adapters."""
    path = folder / header.RECIPE
    recipe = read_settings(path) | {"lora": {"rank": 0}}
    with naming(path):
        path.write_text(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True), encoding="utf-8")
    (folder / header.ASSETS / LORA_FACTS).unlink()


def export_adapter(saved: SavedModel, out: Path, options: ExportOptions) -> None:
    """Write a LoRA run's adapters to the folder `out` as peft would, with the tokenizer or processor."""
    if options.include or options.exclude or options.strip_prefixes or options.format != "safetensors":
        raise UserError("--adapter takes no --include, --exclude, --strip-prefix or --format")
    if out.suffix.lower() in _FILE_SUFFIXES:
        raise UserError(f"{out}: is named like a weights file, but --adapter writes a folder")
    check_place(out, saved.path)
    require_sound(saved)
    lora = saved_lora(saved)
    if not lora:
        raise UserError(f"{saved.path}: has no adapters; --adapter needs a run that trained with lora.rank")
    checks = BackgroundChecks()
    stored = moving_average(saved, checks) if options.ema else saved.weights(checks)
    tensors, config = as_peft(saved, stored, lora)
    with new_export(out, options.overwrite) as scratch:
        copy_tokenizer(saved.assets, scratch)
        with naming(scratch / ADAPTER_CONFIG):
            (scratch / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        checksum = write_safetensors(scratch / ADAPTER_WEIGHTS, prepare(tensors, options))
        files = header.list_files(scratch, {ADAPTER_WEIGHTS: checksum})
        facts = _facts(saved, options) | {"adapter": True, "files": files}
        header.write_header(scratch, header.EXPORT_FORMAT, facts, durable=False)
        checks.wait()


def prepare(tensors: Mapping[str, StoredTensor], options: ExportOptions) -> dict[str, StoredTensor]:
    """Choose the tensors to export by their stored names, then strip prefixes and set their dtype."""
    for flag, patterns in (("--include", options.include), ("--exclude", options.exclude)):
        for pattern in patterns:
            if not any(matches(name, [pattern]) for name in tensors):
                raise UserError(f"{flag} {pattern!r} matches no tensor; `ds-ckpt info --tensors` lists them")
    # From each exported name to the stored one.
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
    """Remove a prefix from the keys of a mapping from exported names to stored ones."""
    if not any(name.startswith(prefix) for name in names):
        raise UserError(f"--strip-prefix: no tensor's name starts with {prefix!r}")
    stripped: dict[str, str] = {}
    for name, old in names.items():
        other = stripped.setdefault(name.removeprefix(prefix), old)
        if other != old:
            raise UserError(f"--strip-prefix gives {other} and {old} the same name; --exclude one of them")
    return stripped


def _convert(name: str, tensor: StoredTensor, dtype: str) -> StoredTensor:
    """Convert a float tensor as it is read, with an error that names it if a value overflows."""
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
    """Write an export's weights, and then a header that lists every file in the folder.

    Args:
        folder: The export, which may already hold its recipe and assets.
        tensors: The state dict.
        options: Gives the format and the size of a shard.
        **facts: Further entries for the header.
    """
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
            with naming(folder / weight_files.INDEX):
                (folder / weight_files.INDEX).write_text(json.dumps(index, indent=2) + "\n")
    header.write_header(
        folder, header.EXPORT_FORMAT, {**facts, "files": header.list_files(folder, checksums)}, durable=False
    )


def _split(tensors: Mapping[str, StoredTensor], limit: int) -> dict[str, dict[str, StoredTensor]]:
    """Group tensors, in order, into files of at most `limit` bytes, named as transformers names them."""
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
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
