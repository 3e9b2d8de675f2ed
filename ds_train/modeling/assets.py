"""Have an engine write what a new model needs besides its weights."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from data_tools.reader import Dataset
from ds_train.checkpoint.adapters import LORA_FACTS, LoraFacts, merged_weights
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.verify import require_sound
from ds_train.config import Recipe
from ds_train.modeling.building import (
    PartFile,
    build_plain,
    make_engine,
    seeded_generators,
    shapes_in,
    tensors_of,
)
from ds_train.modeling.first_weights import plain_first_model
from ds_train.modeling.lora import is_transposed
from ds_train.recipe.loading import run_identity
from ds_train.task import Engine, Origins
from ds_train.tensors.stored import StoredTensor
from ds_train.util.seeds import derive_seed


def write_assets(
    engine_type: type[Engine[Any]],
    recipe: Recipe,
    datasets: Iterable[Dataset],
    folder: Path,
    shapes_only: bool = False,
) -> None:
    """Call the engine's `write_assets` for a new run, and note how `from_pretrained` would open its export.

    Args:
        datasets: The training data.
        shapes_only: Whether frozen weights may be left out, as for `ds-train plan`.
    """
    folder.mkdir(exist_ok=True)
    inherited = _assets_of(SavedModel.find(recipe.init.weights)) if recipe.init.weights else None
    opened = []  # A checkpoint is safe from its run's pruning for as long as it is held.

    def open_model(path: Path) -> tuple[dict[str, StoredTensor], Path | None]:
        saved = SavedModel.find(path)
        require_sound(saved)
        opened.append(saved)
        return merged_weights(saved), _assets_of(saved)

    with seeded_generators(derive_seed(recipe.run.seed, "assets")):
        engine_type.write_assets(recipe, Origins(list(datasets), inherited, open_model, shapes_only), folder)
    (folder / LORA_FACTS).unlink(missing_ok=True)  # The task may have copied an earlier run's assets.
    if shapes_only:
        return
    if (folder / "config.json").is_file():
        _describe_transformers_model(build_plain(make_engine(engine_type, recipe, folder)).module, folder)
    if recipe.active_lora:
        _lora_facts(make_engine(engine_type, recipe, folder)).write(folder)


def _lora_facts(engine: Engine[Any]) -> LoraFacts:
    """Find what a resume and an export must know about a new LoRA run's model, which they do not load."""
    first = plain_first_model(engine)
    new = first.new_parameters()
    # If no file supplies anything, there is no new part to tell from a pretrained one.
    is_from_scratch = len(new) == len(list(first.module.parameters()))
    layers = first.module.named_modules(remove_duplicate=False)
    return LoraFacts(
        new_parameters=[] if is_from_scratch else new,
        transposed_layers=[name for name, layer in layers if is_transposed(layer)],
        base_model=_base_model(engine),
    )


def _base_model(engine: Engine[Any]) -> str | None:
    """Return the name or folder from which transformers loads the run's first weights, if there is one."""
    parent = engine.recipe.init.weights
    if parent:
        if not isinstance(parent, Path) or parent.is_relative_to(engine.recipe.run.dir):
            return None  # A download, which does not last.
        return str(parent.absolute()) if (parent / "config.json").is_file() else None
    files = engine.pretrained()
    if len(files) != 1 or not isinstance(files[0], PartFile):
        return None
    name = run_identity(engine.recipe).get(files[0].key)
    if not isinstance(name, str):
        return None
    return str(Path(name).absolute()) if Path(name).is_dir() else name


def _describe_transformers_model(model: nn.Module, folder: Path) -> None:
    """Note the config under which `from_pretrained` opens an export, if the model is exactly one of its own.

    A wrapper with no tensors of its own may surround it. Adapters or another head make it another model.
    """
    from transformers import PreTrainedModel  # It takes seconds to import, and most tasks do without.

    found = [(name, module) for name, module in model.named_modules() if isinstance(module, PreTrainedModel)]
    if not found:
        return
    name, module = found[0]
    prefix = f"{name}." if name else ""
    stock_type = next(base for base in type(module).__mro__ if base.__module__.startswith("transformers."))
    if stock_type.__name__.endswith("PreTrainedModel"):
        return
    with seeded_generators(0), torch.device("meta"):
        stock = stock_type(copy.deepcopy(module.config))
    expected = {prefix + key: shape for key, shape in shapes_in(tensors_of(stock)).items()}
    if expected == shapes_in(tensors_of(model)):
        config = json.loads(module.config.to_json_string()) | {"architectures": [stock_type.__name__]}
        description = {"prefix": prefix, "config": config, "tied": dict(module.all_tied_weights_keys)}
        (folder / "transformers.json").write_text(json.dumps(description, indent=1))


def _assets_of(saved: SavedModel) -> Path | None:
    return saved.assets if saved.has_recipe else None
