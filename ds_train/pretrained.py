"""Fine-tune a whole transformers model, in three calls.

`write_config` goes in `Engine.write_assets`, `blank_model` in `build_model` and `weights_for` in
`pretrained`. Together they give the model that `from_pretrained` would, but no rank ever holds all of it.
No code from the model's folder is run.
"""

import difflib
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig
from transformers.utils import logging

from data_tools.errors import UserError
from ds_train.modeling.building import PartFile, Supply, load_part, placeholder, seeded_generators, tensors_of
from ds_train.modeling.deferred import DeferredTensors
from ds_train.modeling.hub import pretrained_file, pretrained_weights, processor_files
from ds_train.modeling.weight_sources import has_grown, tables_of
from ds_train.task import WeightFile
from ds_train.tensors.formats.weight_files import open_tensors
from ds_train.tensors.names import unwrapped
from ds_train.tensors.stored import StoredTensor, matches


def write_config(key: str, name: str, assets: Path, **changes: Any) -> None:
    """Save a model's config, generation config, and tokenizer or processor with a run's assets.

    Args:
        key: The recipe's key for the model, for messages.
        name: A folder, or a model on Hugging Face.
        assets: The folder to write to. A task with several models gives each a subfolder.
        changes: Settings to change in the config, such as `id2label` or `vocab_size`.
    """
    config = _config(pretrained_file(key, name, "config.json").parent, **changes)
    if getattr(config, "quantization_config", None):
        raise UserError(f"{key}: {name} is quantized, and cannot be trained; name its unquantized original")
    config.save_pretrained(assets)
    for path in processor_files(key, name):
        if not (assets / path.name).exists():
            shutil.copyfile(path, assets / path.name)


def blank_model(kind: Any, assets: Path) -> Any:
    """Build the model that `write_config` described.

    In a new run it has the values that `weights_for` names from here on, so the task may go on to wrap it,
    add adapters or resize its embeddings.

    Args:
        kind: One of transformers' Auto classes, such as `AutoModelForCausalLM`.
        assets: The folder that `write_config` wrote to.
    """
    model = kind.from_config(_config(assets), dtype=torch.float32, trust_remote_code=False)
    if model.can_generate() and (assets / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(assets)
    load_part(model, (kind, assets))
    return model


def weights_for(kind: Any, key: str, name: str, assets: Path, fresh: Collection[str] = ()) -> WeightFile:
    """Name the pretrained weights of `blank_model(kind, assets)`.

    A head that the file lacks, or has in another shape, starts afresh, and a table that has grown keeps its
    old rows. Any other tensor that the file cannot supply is an error.

    Args:
        kind: The Auto class that `blank_model` is given.
        key: The recipe's key for the model, for messages.
        name: A folder, or a model on Hugging Face.
        assets: The folder that `write_config` wrote to.
        fresh: Patterns for other tensors that the file may lack, by transformers' names.
    """
    path = pretrained_weights(key, name)
    read = cache(partial(_read, kind, path, assets, fresh))
    return PartFile(key, path, None, lambda _: read().tensors, (kind, assets), read)


def _read(kind: Any, path: Path, assets: Path, fresh: Collection[str]) -> Supply:
    """Find what a file supplies. transformers loads placeholders, so no large tensor is read."""
    stored = {unwrapped(name): tensor for name, tensor in open_tensors(path).items()}
    config = _config(assets)
    with seeded_generators(0), _quietly():
        with torch.device("meta"):
            model_type = type(kind.from_config(config, trust_remote_code=False))
        with DeferredTensors() as deferred:
            placeholders = {name: placeholder(deferred, tensor) for name, tensor in stored.items()}
            # Only transformers knows how its files' names and layouts map to those of today's modules.
            model, report = model_type.from_pretrained(
                None,
                config=config,
                state_dict=placeholders,
                dtype=torch.float32,
                generation_config=GenerationConfig(),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,
            )

    unchanged = {_place(placeholders[name]): tensor for name, tensor in stored.items()}
    tensors = {
        name: unchanged.get(_place(tensor)) or _converted(deferred, tensor)
        for name, tensor in tensors_of(model).items()
    }
    unfit = dict.fromkeys(report["missing_keys"], "missing from the file")
    tables = tables_of(model)
    for name, in_file, in_model in report["mismatched_keys"]:
        if name in tables and has_grown(in_file, in_model):
            tensors[name] = _table_like(name, tuple(in_file), stored)
        else:
            unfit[name] = f"{list(in_file)} in the file, {list(in_model)} in the model"
    for tied, original in model.all_tied_weights_keys.items():
        if model.get_parameter(tied) is model.get_parameter(original):
            tensors[tied] = tensors[original]
            unfit.pop(tied, None)
            if original in unfit:
                unfit[tied] = unfit[original]

    unknown = sorted(report["unexpected_keys"])
    hint = f", which has {unknown[0]}" if unknown and len(unfit) * 2 > len(tensors) else ""
    lacking = {
        name: reason + hint
        for name, reason in sorted(unfit.items())
        if not matches(name, fresh) and not _may_be_new(model, name, name in report["missing_keys"], tables)
    }
    return Supply({name: tensor for name, tensor in tensors.items() if name not in unfit}, lacking)


def _may_be_new(model: Any, name: str, is_missing: bool, tables: Collection[str]) -> bool:
    """Whether a tensor belongs to a head that is new to this file, or to one for other classes."""
    if name.endswith("num_batches_tracked"):
        return True
    base = model.base_model
    body = {*base.state_dict(keep_vars=True).values()}
    in_head = model.state_dict(keep_vars=True)[name] not in body or ".pooler." in f".{name}"
    if not in_head:
        return False
    if is_missing:
        return type(model).__name__ not in (model.config.architectures or ()) or ".pooler." in f".{name}"
    return name not in tables


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _converted(deferred: DeferredTensors, tensor: Tensor) -> StoredTensor:
    """A tensor that transformers computes from the file's, such as its stack of all experts."""

    def stretches(start: int, stop: int) -> list[np.ndarray]:
        return [deferred.value(tensor).reshape(-1)[start:stop].numpy()] if stop > start else []

    return StoredTensor(tuple(tensor.shape), torch.empty(0, dtype=tensor.dtype).numpy().dtype, stretches)


def _table_like(name: str, shape: tuple[int, ...], stored: Mapping[str, StoredTensor]) -> StoredTensor:
    """The stored table of this shape whose name is most like `name`."""
    candidates = [other for other in stored if stored[other].shape == shape]
    return stored[difflib.get_close_matches(name, candidates, n=1, cutoff=0)[0]]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bar and its report, which every rank would print."""
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _config(folder: Path, **changes: Any) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes)
    config._attn_implementation = None  # A file could name a kernel to download and run.
    return config
