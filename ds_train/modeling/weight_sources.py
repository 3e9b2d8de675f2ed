"""Find the tensors that files supply for a new run, and refuse files that do not fit the model."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from data_tools.errors import UserError
from data_tools.storage.location import Location
from ds_train.checkpoint.adapters import merged_weights
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.verify import require_sound
from ds_train.modeling.building import PartFile, build_plain, shapes_in, tensors_of
from ds_train.recipe.registry import suggest
from ds_train.task import Engine, WeightFile
from ds_train.tensors.formats.weight_files import open_tensors
from ds_train.tensors.names import match_names
from ds_train.tensors.stored import EXTRA_STATE, Shapes, StoredTensor, check_fit, listing, matches

log = logging.getLogger(__name__)

REPLACE = "To start some of them afresh, such as a new head, list them in init.replace."


@dataclass(frozen=True)
class Offer:
    """One file's tensors. They stay on disk until they are read."""

    path: Path
    tensors: dict[str, StoredTensor]
    # Prefixes of the model's names that the file must supply. None is whatever it has.
    covers: tuple[str, ...] | None
    # Whether a table may have more rows in the model than in the file.
    may_grow: bool


def starting_weights(
    engine: Engine[Any], remedy: str = REPLACE, adapt: bool = True
) -> dict[str, StoredTensor]:
    """The tensors that files supply for a new run, by the model's names."""
    files = [] if engine.recipe.init.weights else engine.pretrained()
    by_file = supplied_tensors(engine, build_plain(engine).module, files, remedy, adapt)
    return {name: tensor for tensors in by_file.values() for name, tensor in tensors.items()}


def supplied_tensors(
    engine: Engine[Any],
    model: nn.Module,
    files: Sequence[WeightFile],
    remedy: str = REPLACE,
    adapt: bool = True,
) -> dict[Path, dict[str, StoredTensor]]:
    """Match `init.weights` and the task's `files` to the model by name.

    Args:
        remedy: Ends the message about a file that does not fit.
        adapt: Whether the task may add to a file's tensors, with `Engine.adapt`.

    Returns:
        Each file's tensors, less those in `init.replace`. A table may have fewer rows than the model's.
    """
    init = engine.recipe.init
    shapes = shapes_in(tensors_of(model))
    offers = [_parent(init.weights)] if init.weights else [_open(file, init.replace) for file in files]
    _check_patterns(init.replace, [*shapes, *(name for offer in offers for name in offer.tensors)])

    supplied: dict[Path, dict[str, StoredTensor]] = defaultdict(dict)
    for offer in offers:
        tensors = _with_model_names(offer.tensors, shapes)
        if adapt:
            tensors = engine.adapt(tensors, open_tensors)
        tensors = _without_other_parts(offer.path, _with_ties(tensors, model), shapes)
        kept = {name: tensors[name] for name in tensors if not matches(name, init.replace)}
        required = tuple(kept) if offer.covers is None else offer.covers
        wanted = {
            name: shape
            for name, shape in shapes.items()
            if name.startswith(required) and not matches(name, init.replace)
        }
        for name in tables_of(model) if offer.may_grow else ():
            if name in kept and name in wanted and has_grown(kept[name].shape, shapes[name]):
                wanted[name] = kept[name].shape
        check_fit(offer.path, kept, wanted, remedy)
        supplied[offer.path] |= kept
    return supplied


def refuse_lacking(path: Path, lacking: Mapping[str, str], replace: Collection[str]) -> None:
    """Raise if a file lacks tensors that it should have, and `init.replace` does not name them."""
    lines = [f"{name}: {reason}" for name, reason in lacking.items() if not matches(name, replace)]
    if lines:
        problem = listing("would start at random", lines)
        raise UserError("\n".join([f"{path}: its tensors do not fit the model", *problem, REPLACE]))


def tables_of(model: nn.Module) -> set[str]:
    """The names of the embedding tables, and of the output layers that have a row for each token."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            tables.append(module.get_output_embeddings())  # type: ignore[operator]
    parameters = {
        parameter for table in tables if isinstance(table, nn.Module) for parameter in table.parameters()
    }
    return {
        name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in parameters
    }


def has_grown(stored: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether a table has gained rows, and is otherwise of the stored shape."""
    return len(stored) == len(shape) > 0 and stored[0] < shape[0] and tuple(stored[1:]) == tuple(shape[1:])


def _parent(path: Location) -> Offer:
    parent = SavedModel.find(path)
    require_sound(parent)
    return Offer(parent.path, merged_weights(parent), covers=("",), may_grow=True)


def _open(file: WeightFile, replace: Collection[str]) -> Offer:
    """Open one of the task's files, and give its tensors the names that the task converts them to."""
    if not file.path.is_file():
        names = ", ".join(f"{prefix}*" for prefix in file.covers or [""])
        raise UserError(
            f"{file.path}: no such file. It must supply {names}. "
            f"Point {file.key} at it, or set {file.key}=null to start those weights at random."
        )
    if isinstance(file, PartFile):
        refuse_lacking(file.path, file.read().lacking, replace)
    return Offer(file.path, file.convert(open_tensors(file.path)), file.covers, may_grow=file.covers is None)


def _check_patterns(patterns: Iterable[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            modules = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
            raise UserError(
                f"init.replace: no tensor matches {pattern!r}; {suggest(pattern, sorted(modules))}"
            )


def _with_model_names(tensors: dict[str, StoredTensor], shapes: Shapes) -> dict[str, StoredTensor]:
    """Rename the tensors that the model knows by another name, and leave the others as they are."""
    matched = match_names(tensors, shapes)
    used = set(matched.values())
    others = {name: tensor for name, tensor in tensors.items() if name not in used}
    return {name: tensors[stored] for name, stored in matched.items()} | others


def _with_ties(tensors: dict[str, StoredTensor], model: nn.Module) -> dict[str, StoredTensor]:
    """Add the other names of tied parameters, which files often store once."""
    names = dict(model.named_parameters(remove_duplicate=False))
    found = {parameter: tensors[name] for name, parameter in names.items() if name in tensors}
    return {name: found[parameter] for name, parameter in names.items() if parameter in found} | tensors


def _without_other_parts(
    path: Path, tensors: dict[str, StoredTensor], shapes: Shapes
) -> dict[str, StoredTensor]:
    """Leave out the top-level modules that this model does not have, such as another task's head."""
    parts = {EXTRA_STATE, *map(_part, shapes)}
    kept = {name: tensor for name, tensor in tensors.items() if _part(name) in parts}
    if not kept:
        in_file = ", ".join(list(tensors)[:3]) or "none"
        in_model = ", ".join(list(shapes)[:3])
        raise UserError(
            f"{path}: none of its tensors has a name that the model knows. "
            f"It has {in_file}, where the model has {in_model}"
        )
    unused = sorted({_part(name) for name in tensors} - parts)
    if unused:
        log.info("%s: this model has no %s, so those weights are left out", path, " or ".join(unused))
    return kept


def _part(name: str) -> str:
    return name.partition(".")[0]
