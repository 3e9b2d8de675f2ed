"""List the keys that a task's `predict` takes, for `ds-train predict --help`."""

import ast
import inspect
import itertools
import json
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ds_train.checkpoint.header import RECIPE, RUN_HEADER
from ds_train.checkpoint.saved import SavedModel, as_location
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.registry import built_in_predict_options, engine_type, task_names

_WIDTH = 100


def describe_keys(saved: Path | None, arguments: Sequence[str]) -> str:
    """Describe the keys of a saved model's task, of a built-in task by its name, or else of every task.

    Args:
        arguments: The command's `key=value` pairs, of which `task=` lets a task of the user's be imported.
    """
    if saved and str(saved) in task_names() and not saved.exists():
        return _describe(str(saved), built_in_predict_options(str(saved)))
    if not saved or not isinstance(as_location(saved), Path):  # Help is not worth a download.
        return "\n\n".join(_describe(task, built_in_predict_options(task)) for task in task_names())
    file = saved / RECIPE if (saved / RUN_HEADER).is_file() else SavedModel.find(saved).recipe
    recipe = load_recipe(file, [argument for argument in arguments if argument.startswith("task=")])
    if recipe.task in task_names():
        return _describe(recipe.task, built_in_predict_options(recipe.task))
    return _describe(recipe.task, engine_type(recipe).predict_options)


def _describe(task: str, options: type[BaseModel]) -> str:
    """Format a line for each key, with its default and what it means."""
    if not options.model_fields:
        return f"{task} takes no keys."
    docstrings = _docstrings(options)
    settings = {name: f"{name}={_default(field)}" for name, field in options.model_fields.items()}
    width = max(map(len, settings.values()))
    lines = [f"The keys of {task}:"]
    for name, field in options.model_fields.items():
        meaning = field.description or docstrings.get(name, "")
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(map(str, get_args(field.annotation)))}."
        line = f"{settings[name]:{width}}  {'Required. ' * field.is_required()}{' '.join(meaning.split())}"
        lines.append(textwrap.fill(line, _WIDTH, initial_indent="  ", subsequent_indent=" " * (width + 4)))
    return "\n".join(lines)


def _default(field: FieldInfo) -> str:
    """Write a key's default as on the command line, or nothing if it has none."""
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    if value is None or value == ():
        return ""
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def _docstrings(options: type[BaseModel]) -> dict[str, str]:
    """Read the docstring under each key from the class's source. pydantic would, but at every import."""
    found = {}
    for section in reversed(options.__mro__[: options.__mro__.index(BaseModel)]):
        with suppress(OSError, TypeError):  # It has no source, as in a notebook.
            definition = ast.parse(textwrap.dedent(inspect.getsource(section))).body[0]
            for pair in itertools.pairwise(getattr(definition, "body", [])):
                match pair:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(
                        value=ast.Constant(value=str(text))
                    ):
                        found[name] = text
    return found
