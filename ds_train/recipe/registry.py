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
from ds_train.config import Recipe, Section

if TYPE_CHECKING:
    from ds_train.task import Engine

ENTRY_POINTS = "ds_train.tasks"


def task_names() -> list[str]:
    """Return the names of the built-in tasks."""
    folder = Path(__file__).parents[1] / "engines"
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules([str(folder)])]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Finish an error message with the choice that is nearest to `word`, or else with all of them."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, 1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(choices)}"


def is_trusted(task: str) -> bool:
    """Return whether a saved recipe may name this task: it is built in, installed or already imported."""
    return task in task_names() or task in sys.modules or task in _installed_tasks()


def recipe_type(task: str) -> type[Recipe]:
    """Import a task, and return its subclass of `Recipe`."""
    found = _task_attribute(task, "config", "RECIPE")
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise UserError(f"task {task!r}: its RECIPE must be a subclass of ds_train.config.Recipe")
    return found


def engine_type(recipe: Recipe) -> "type[Engine[Any]]":
    """Import a recipe's task, and return its subclass of `Engine`.

    The `ENGINE` of a task with several engines is a function, which chooses one by the recipe.
    """
    found = _task_attribute(recipe.task, "engine", "ENGINE")
    engine_class = found if isinstance(found, type) else found(recipe)
    missing = sorted(getattr(engine_class, "__abstractmethods__", ()))
    if missing:
        raise UserError(f"task {recipe.task!r}: {engine_class.__name__} must define {', '.join(missing)}")
    return engine_class


def built_in_predict_options(task: str) -> type[Section]:
    """Return the keys of a built-in task's `predict`. Its `config` has them, which needs no torch."""
    return _task_attribute(task, "config", "PredictOptions")


@cache
def _installed_tasks() -> dict[str, str]:
    """Return the module of each task that an installed package declares as an entry point."""
    return {entry_point.name: entry_point.module for entry_point in metadata.entry_points(group=ENTRY_POINTS)}


def _task_attribute(task: str, submodule: str, name: str) -> Any:
    """Get `name` from the task's module or, if that is a package without it, from its `submodule`."""
    module = _import_task(task)
    submodule_path = f"{module.__name__}.{submodule}"
    if not hasattr(module, name) and hasattr(module, "__path__") and importlib.util.find_spec(submodule_path):
        module = importlib.import_module(submodule_path)
    if not hasattr(module, name):
        raise UserError(f"task {task!r}: {module.__name__} defines no {name}")
    return getattr(module, name)


def _import_task(task: str) -> Any:
    """Import a task by its built-in name, its entry point or its import path."""
    if task in task_names():
        return importlib.import_module(f"ds_train.engines.{task.replace('-', '_')}")
    path = _installed_tasks().get(task, task)
    if task.endswith(".py"):
        dotted = ".".join(Path(task).with_suffix("").parts)
        raise UserError(f"task {task!r}: name the module by its import path, such as {dotted.lstrip('/.')}")
    if all(word.isidentifier() for word in path.split(".")):
        # As under `python -m`, so that every launcher finds the same modules.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            return importlib.import_module(path)
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):
                raise UserError(f"task {task!r}: needs {error.name}, which is not installed") from None
    raise UserError(
        f"unknown task {task!r}; {suggest(task, [*task_names(), *_installed_tasks()])} "
        "(a module of your own must be importable from here)"
    )
