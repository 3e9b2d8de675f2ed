"""Load a recipe: its parents, then its own keys, then `key=value` overrides."""

import difflib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

import ds_configs
from data_tools.errors import UserError
from data_tools.secrets import hide_all
from data_tools.util.files import MAX_NESTING, parse_yaml, read_settings
from ds_train.checkpoint.header import HEADER, RECIPE, RUN_HEADER
from ds_train.config import DatasetEntry, Recipe
from ds_train.recipe.registry import is_trusted, recipe_type, suggest, task_names
from ds_train.util.dataset_names import name_datasets, renamed, safe_names

Model = TypeVar("Model", bound=BaseModel)

BUILT_IN = Path(ds_configs.__file__).with_name("recipes")
# Marks a tree whose task was chosen by a run, a checkpoint or an export. No file can hold this key.
_SAVED: Any = object()
_DATASET_KEYS = ("data.train", "data.val")
_ALTERNATIVE = {"train.steps": "epochs", "train.epochs": "steps"}


def built_in_recipes() -> dict[str, Path]:
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(BUILT_IN.glob("*/*.yaml"))}


def load_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`source` is a YAML file or a built-in name."""
    path = _find(str(source), Path())
    pairs, origins = split_overrides(overrides), dict[str, str]()
    tree = _read(path, ())
    for key, text in pairs.items():
        _assign(tree, key, _override_value(key, text))
        origins[key] = "command line"
    if not isinstance(tree.get("task"), str):
        raise UserError(f"{source}: set 'task' ({', '.join(task_names())}), or 'extends' to another recipe")
    run = tree.setdefault("run", {})
    if isinstance(run, dict):
        run.setdefault("dir", f"runs/{tree['task']}-{path.stem}")
    if (saved := tree.pop(_SAVED, None)) and "task" not in pairs and not is_trusted(tree["task"]):
        raise UserError(
            f"{saved}: its task is {tree['task']!r}, and a saved file may not choose what code runs. "
            f"If you trust that module, add {shlex.quote('task=' + tree['task'])} (in Python, import it)"
        )
    return validate(recipe_type(tree["task"]), tree, str(source), origins)


def recipe_values(recipe: Recipe) -> dict[str, Any]:
    """Every key as plain values, to be saved or shown. No URL has its secrets, whatever its key's type."""
    return hide_all(recipe.model_dump(mode="json"))


def dump_recipe(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe_values(recipe), sort_keys=False, allow_unicode=True)


def run_identity(recipe: Recipe) -> dict[str, Any]:
    """The keys that fix the loss curve."""
    values = {**dict(_leaves(recipe_values(recipe))), "data.lanes": recipe.lanes}
    return {
        key: value
        for key, value in values.items()
        if not any(key == free or key.startswith(f"{free}.") for free in recipe.free_keys)
    }


def split_overrides(overrides: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"{override!r} is not of the form key=value")
        pairs.pop(key, None)
        pairs[key] = text
    return pairs


def validate(model: type[Model], values: Any, origin: str, origins: Mapping[str, str] | None = None) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            nested = (place for name, place in (origins or {}).items() if f"{name}.".startswith(f"{key}."))
            lines.append(f"{next(nested, origin)}: {_explain(model, key, problem)}")
        raise UserError("\n".join(lines)) from None


def _explain(model: type[BaseModel], key: str, problem: ErrorDetails) -> str:
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] != "extra_forbidden":
        message = problem["msg"].removeprefix("Value error, ")
        is_section = problem["type"] == "value_error" and isinstance(problem["input"], dict)
        return message if is_section else f"{key}={problem['input']!r}: {message[0].lower()}{message[1:]}"
    value = problem["input"]
    if isinstance(value, dict) and value:
        key += "." + next(_leaves(value), ("", None))[0]
    section, _, name = key.rpartition(".")
    known = list(_keys(model))
    if key.startswith(tuple(f"{prefix}." for prefix in _DATASET_KEYS)):
        known = [f"{section}.{field}" for field in DatasetEntry.model_fields]
    same_name = [other for other in known if other.rpartition(".")[2] == name]
    siblings = [other for other in known if other.rpartition(".")[0] == section]
    near_names = difflib.get_close_matches(name.lower(), [other.rpartition(".")[2] for other in siblings], 1)
    candidates = same_name or [f"{section}.{near}".lstrip(".") for near in near_names] or known
    return (
        f"unknown key {key!r}; did you mean {difflib.get_close_matches(key.lower(), candidates, 1, 0)[0]!r}?"
    )


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in _DATASET_KEYS:
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value


def _find(name: str, beside: Path) -> Path:
    if (beside / name).is_file():
        return beside / name
    if name in built_in_recipes():
        return built_in_recipes()[name]
    raise UserError(f"{name!r} is neither a file nor a built-in recipe; {suggest(name, built_in_recipes())}")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path}: 'extends' leads back to this file")
    if len(children) > MAX_NESTING:
        raise UserError(f"{children[0]}: 'extends' leads through more than {MAX_NESTING} files")
    settings = read_settings(path)
    settings = renamed(settings, safe_names(settings))
    parent = settings.pop("extends", None)
    tree = _read(_find(str(parent), path.parent), (*children, path.resolve())) if parent else {}
    own = dict(_leaves(settings))
    if all(own.get(key) is not None for key in _ALTERNATIVE):
        raise UserError(f"{path}: set only one of {' and '.join(_ALTERNATIVE)}")
    for key, value in own.items():
        if value is not None or "." in key:  # A section with nothing under it changes nothing.
            _assign(tree, key, value)
    if path.name == RECIPE and any(path.with_name(name).exists() for name in (HEADER, RUN_HEADER)):
        tree[_SAVED] = path
    elif "task" in own:
        tree.pop(_SAVED, None)
    return tree


def _override_value(key: str, text: str) -> Any:
    """Scalars stay text until their key's type converts them, so `run.dir=007` keeps its zeros."""
    if text.lstrip().startswith(("[", "{")):
        return parse_yaml(text, f"command line: {key}")
    return None if text.lower() in ("null", "none") else text


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(value, dict) and key not in _DATASET_KEYS:
        for leaf in _leaves(value, f"{key}."):
            _assign(tree, *leaf)
        return
    *sections, name = key.split(".")
    if len(sections) > MAX_NESTING:
        raise UserError(f"{key[:60]}…: nested more than {MAX_NESTING} levels deep")
    for section in sections:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    tree[name] = name_datasets(value) if key in _DATASET_KEYS else value
    if key in _ALTERNATIVE and value is not None:
        tree.pop(_ALTERNATIVE[key], None)
