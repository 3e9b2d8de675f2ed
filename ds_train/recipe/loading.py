"""Load a recipe in layers: the files that it extends, then its own keys, then `key=value` overrides."""

import json
import logging
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

import yaml

import ds_configs
from data_tools.errors import UserError
from data_tools.secrets import hide_all
from data_tools.util.files import MAX_NESTING, parse_yaml, read_settings
from ds_train.checkpoint.header import HEADER, RECIPE, RUN_HEADER
from ds_train.config import Recipe
from ds_train.recipe.registry import is_trusted, recipe_type, suggest, task_names
from ds_train.recipe.validation import DATASET_KEYS, flatten, validate
from ds_train.util.dataset_names import name_datasets, renamed, safe_names

log = logging.getLogger(__name__)

BUILT_IN = Path(ds_configs.__file__).with_name("recipes")
_COMMAND_LINE = "command line"
# Setting either length clears the other, which an earlier layer may have set.
_OTHER_LENGTH = {"train.steps": "epochs", "train.epochs": "steps"}
# These change a run, and a release may choose quicker values for a built-in recipe.
_TUNED_KEYS = ("precision", "train.micro_batch")


class _Layer(NamedTuple):
    """The keys that one file, or the command line, sets."""

    source: str
    values: dict[str, Any]
    # False for a built-in recipe, and for a listing of every key that ds-train wrote.
    is_users_own: bool = True
    # Whether it lies in a run, checkpoint or export, which may have come from a stranger.
    is_saved: bool = False


def built_in_recipes() -> dict[str, Path]:
    """Return the file of each built-in recipe, by names such as `polygon/tiny`."""
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(BUILT_IN.glob("*/*.yaml"))}


def load_recipe(
    source: str | Path, overrides: Sequence[str] = (), *, to_train: bool = False, fresh: bool = False
) -> Recipe:
    """Read and check a recipe.

    Args:
        source: A YAML file, or the name of a built-in recipe.
        overrides: Texts of the form `key=value`, which take precedence over the file.
        to_train: Whether its hooks would run. Those that only a saved file names are then refused, and
            are otherwise left out.
        fresh: Whether a run that is already in `run.dir` will be set aside, and not resumed.

    Returns:
        An instance of the task's own subclass of `Recipe`.
    """
    path = _find_file(str(source), Path())
    given = {key: _parse_override(key, text) for key, text in split_overrides(overrides).items()}
    layers = [*_read_layers(path), _Layer(_COMMAND_LINE, given)]
    tree: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.values.items():
            _assign(tree, key, value)

    task = tree.get("task")
    if not isinstance(task, str):
        raise UserError(f"{source}: set 'task' ({', '.join(task_names())}), or 'extends' to another recipe")
    chooser = layers[_last_to_set("task", layers)]
    if chooser.is_saved and not is_trusted(task):
        raise UserError(
            f"{chooser.source}: its task is {task!r}, and a saved file may not choose what code runs. "
            f"If you trust that module, add {quote('task=' + task)} (in Python, import it)"
        )
    if isinstance(tree.setdefault("run", {}), dict):
        tree["run"].setdefault("dir", f"runs/{task}-{path.stem}")
        _drop_saved_hooks(tree["run"], layers, refuse=to_train)
        if to_train and not fresh:
            _keep_earlier_tuning(tree, layers)
    recipe = validate(recipe_type(task), tree, str(source), dict.fromkeys(given, _COMMAND_LINE))
    _refuse_ignored_keys(recipe, layers)
    return _without_anothers_upload(recipe, path, layers) if to_train else recipe


def recipe_values(recipe: Recipe) -> dict[str, Any]:
    """Return every key as plain values, to be saved or shown. No URL in them has its secrets."""
    return hide_all(recipe.model_dump(mode="json"))


def dump_recipe(recipe: Recipe) -> str:
    """Write every key as YAML that `load_recipe` reads back."""
    return yaml.safe_dump(recipe_values(recipe), sort_keys=False, allow_unicode=True)


def run_identity(recipe: Recipe) -> dict[str, Any]:
    """Return the keys that decide the loss curve, and so may not change when a run resumes."""
    values = dict(flatten(recipe_values(recipe))) | {"data.lanes": recipe.lanes}
    free_prefixes = tuple(f"{key}." for key in recipe.free_keys)
    return {key: value for key, value in values.items() if not f"{key}.".startswith(free_prefixes)}


def split_overrides(overrides: Sequence[str]) -> dict[str, str]:
    """Split `key=value` texts into a dict, in which a repeated key has its last value and position."""
    pairs: dict[str, str] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"{override!r} is not of the form key=value")
        pairs.pop(key, None)
        pairs[key] = text
    return pairs


def _keep_earlier_tuning(tree: dict[str, Any], layers: Sequence[_Layer]) -> None:
    """Let a run resume with the precision and micro-batch that its built-in recipe had when it started."""
    stored = Path(str(tree["run"]["dir"])).expanduser() / RECIPE
    if not stored.is_file() or not any(stored.parent.glob("checkpoints/step-*")):
        return
    earlier = dict(flatten(read_settings(stored)))
    now = dict(flatten(tree))
    built_in = [layer for layer in layers if Path(layer.source).is_relative_to(BUILT_IN)]
    for key in _TUNED_KEYS:
        position = _last_to_set(key, layers)
        is_ours = position >= 0 and layers[position] in built_in
        if is_ours and earlier.get(key, now[key]) != now[key]:
            log.warning("%s keeps %s=%s; a new run would have %s", stored.parent, key, earlier[key], now[key])
            _assign(tree, key, earlier[key])


def _drop_saved_hooks(run: dict[str, Any], layers: Sequence[_Layer], *, refuse: bool) -> None:
    """Remove `run.hooks` unless the user has named them, as a saved file may not choose what code runs."""
    chooser = layers[_last_to_set("run.hooks", layers)]
    if not (run.get("hooks") and chooser.is_saved):
        return
    hooks = json.dumps(run.pop("hooks"), default=str)
    if refuse:
        raise UserError(
            f"{chooser.source}: it has hooks, and a saved file may not choose what code runs. If you "
            f"trust them, add {quote('run.hooks=' + hooks)}. To train without them, add run.hooks=null"
        )


def _without_anothers_upload(recipe: Recipe, path: Path, layers: Sequence[_Layer]) -> Recipe:
    """Turn off a `checkpoint.upload` that only another run's saved recipe names.

    The place is that run's, and a stranger's file must not choose where a new run's weights are sent.
    """
    chooser = layers[_last_to_set("checkpoint.upload", layers)]
    is_own_run = path.resolve() == (recipe.run.dir / RECIPE).resolve() and chooser.source == str(path)
    if not (recipe.checkpoint.upload and chooser.is_saved) or is_own_run:
        return recipe
    log.warning(
        "%s: its checkpoint.upload is that run's own. To upload this one, set the key", chooser.source
    )
    return recipe.model_copy(update={"checkpoint": recipe.checkpoint.model_copy(update={"upload": None})})


def _refuse_ignored_keys(recipe: Recipe, layers: Sequence[_Layer]) -> None:
    """Raise if the user gave a key that has no effect a value other than its default.

    A key that a later layer switches off is accepted, so that one override can change a file's schedule.
    """
    for ignored in recipe.ignored_keys():
        for key in ignored.keys:
            position = _last_to_set(key, layers)
            if position < max(0, _last_to_set(ignored.because_of, layers)):
                continue
            section_name, _, name = key.rpartition(".")
            section = attrgetter(section_name)(recipe) if section_name else recipe
            is_default = getattr(section, name) == type(section).model_fields[name].default
            if layers[position].is_users_own and not is_default:
                raise UserError(
                    f"{layers[position].source}: {key} would do nothing, because {ignored.because_of} is "
                    f"{attrgetter(ignored.because_of)(recipe)}. Remove it, or set {ignored.remedy}."
                )


def _last_to_set(key: str, layers: Sequence[_Layer]) -> int:
    """Return the index of the last layer that sets a key, or -1 if none does."""
    indices = [index for index, layer in enumerate(layers) if key in dict(flatten(layer.values))]
    return max(indices, default=-1)


def _find_file(name: str, folder: Path) -> Path:
    """Find a recipe as a file relative to `folder`, or else among the built-in ones."""
    if (folder / name).is_file():
        return folder / name
    if name in built_in_recipes():
        return built_in_recipes()[name]
    if (folder / name).is_dir():
        stored = folder / name / RECIPE
        remedy = f"name its recipe, {stored}" if stored.is_file() else "it holds no run"
        raise UserError(f"{name}: is a folder, and not a recipe; {remedy}")
    raise UserError(f"{name!r} is neither a file nor a built-in recipe; {suggest(name, built_in_recipes())}")


def _read_layers(path: Path, children: tuple[Path, ...] = ()) -> Iterator[_Layer]:
    """Yield the files that `path` extends, from the most distant, and then `path` itself."""
    if path.resolve() in children:
        raise UserError(f"{path}: 'extends' leads back to this file")
    if len(children) > MAX_NESTING:
        raise UserError(f"{children[0]}: 'extends' leads through more than {MAX_NESTING} files")
    settings = read_settings(path)
    settings = renamed(settings, safe_names(settings))
    is_saved = path.name == RECIPE and any(path.with_name(name).exists() for name in (HEADER, RUN_HEADER))
    parent = settings.pop("extends", None)
    if parent:
        for layer in _read_layers(_find_file(str(parent), path.parent), (*children, path.resolve())):
            yield layer._replace(is_saved=True) if is_saved else layer  # A saved file chose it.

    # A section with nothing under it changes nothing.
    values = {key: value for key, value in flatten(settings) if value is not None or "." in key}
    if all(values.get(key) is not None for key in _OTHER_LENGTH):
        raise UserError(f"{path}: set only one of {' and '.join(_OTHER_LENGTH)}")
    # People never write init.branch, so it marks the output of `dump_recipe`, wherever that is copied to.
    is_users_own = not ("init.branch" in values or path.is_relative_to(BUILT_IN))
    yield _Layer(str(path), values, is_users_own, is_saved)


def _parse_override(key: str, text: str) -> Any:
    """Parse a list, a mapping or null. Other values stay text, so that `run.dir=007` keeps its zeros."""
    if text.lstrip().startswith(("[", "{")):
        return parse_yaml(text, f"{_COMMAND_LINE}: {key}")
    return None if text.lower() in ("null", "none") else text


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in nested dicts. A mapping merges into its section, but datasets are replaced."""
    if isinstance(value, dict) and key not in DATASET_KEYS:
        for inner_key, inner_value in flatten(value, f"{key}."):
            _assign(tree, inner_key, inner_value)
        return
    *sections, name = key.split(".")
    if len(sections) > MAX_NESTING:
        raise UserError(f"{key[:60]}…: nested more than {MAX_NESTING} levels deep")
    for section in sections:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    tree[name] = name_datasets(value) if key in DATASET_KEYS else value
    if key in _OTHER_LENGTH and value is not None:
        tree.pop(_OTHER_LENGTH[key], None)
