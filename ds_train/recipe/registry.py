"""Find a task: a folder of `engines/`, an installed entry point, or a module by its import path.

A task has a `RECIPE` and an `ENGINE`. A package may keep them in `config` and `engine` modules, so that
checking a recipe imports no torch.
"""

import difflib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_tools.errors import UserError
from ds_train.config import Recipe

if TYPE_CHECKING:
    from ds_train.task import Engine

ENTRY_POINTS = "ds_train.tasks"


def task_names() -> list[str]:
    """Of the built-in tasks."""
    folder = Path(__file__).parents[1] / "engines"
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules([str(folder)])]


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, 1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(choices)}"


def is_trusted(task: str) -> bool:
    """Whether the user has already chosen to run its code, so that a saved file may name it."""
    return task in task_names() or task in sys.modules or task in _installed()


def recipe_type(task: str) -> type[Recipe]:
    found = _find(task, "config", "RECIPE")
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise UserError(f"task {task!r}: its RECIPE must be a subclass of ds_train.config.Recipe")
    return found


def engine_type(recipe: Recipe) -> "type[Engine[Any]]":
    """A task with several engines has, as its ENGINE, a function that chooses by the recipe."""
    found = _find(recipe.task, "engine", "ENGINE")
    kind = found if isinstance(found, type) else found(recipe)
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise UserError(f"task {recipe.task!r}: {kind.__name__} must define {', '.join(missing)}")
    return kind


@cache
def _installed() -> dict[str, str]:
    return {point.name: point.module for point in metadata.entry_points(group=ENTRY_POINTS)}


def _find(task: str, part: str, name: str) -> Any:
    module = _import(task)
    inner = f"{module.__name__}.{part}"
    if not hasattr(module, name) and hasattr(module, "__path__") and importlib.util.find_spec(inner):
        module = importlib.import_module(inner)
    if not hasattr(module, name):
        raise UserError(f"task {task!r}: {module.__name__} defines no {name}")
    return getattr(module, name)


def _import(task: str) -> Any:
    if task in task_names():
        return importlib.import_module(f"ds_train.engines.{task.replace('-', '_')}")
    path = _installed().get(task, task)
    if task.endswith(".py"):
        dotted = ".".join(Path(task).with_suffix("").parts)
        raise UserError(f"task {task!r}: name the module by its import path, such as {dotted.lstrip('/.')}")
    if all(word.isidentifier() for word in path.split(".")):
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)  # As under `python -m`, so that every launcher finds the same modules.
        try:
            return importlib.import_module(path)
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):
                raise UserError(f"task {task!r}: needs {error.name}, which is not installed") from None
    raise UserError(
        f"unknown task {task!r}; {suggest(task, [*task_names(), *_installed()])} "
        "(a module of your own must be importable from here)"
    )
