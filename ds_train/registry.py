"""Find a task by name. Each folder of `engines/` has `config.RECIPE` and `engine.ENGINE`."""

import difflib
import importlib
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_tools.errors import UserError
from ds_train.config import Recipe

if TYPE_CHECKING:
    from ds_train.task import Engine


def task_names() -> list[str]:
    folder = Path(__file__).with_name("engines")
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules([str(folder)])]


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, 1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(choices)}"


def _module(task: str, name: str) -> Any:
    if task not in task_names():
        raise UserError(f"unknown task {task!r}; {suggest(task, task_names())}")
    return importlib.import_module(f"ds_train.engines.{task.replace('-', '_')}.{name}")


def recipe_type(task: str) -> type[Recipe]:
    """Imports no torch, so a recipe is checked at once."""
    return _module(task, "config").RECIPE


def engine_type(recipe: Recipe) -> "type[Engine[Any]]":
    """A task with several engines has, as its ENGINE, a function that chooses by the recipe."""
    found = _module(recipe.task, "engine").ENGINE
    return found if isinstance(found, type) else found(recipe)
