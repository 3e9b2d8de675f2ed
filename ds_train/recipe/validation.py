"""Check values against a section's keys, and explain each mistake in one line."""

from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from data_tools.errors import UserError
from ds_train.config import DatasetEntry
from ds_train.recipe.suggestions import explain_unknown

Model = TypeVar("Model", bound=BaseModel)

# The value of each is a mapping from names that the user chooses, and not a section.
DATASET_KEYS = ("data.train", "data.val")


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every leaf of nested dicts."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in DATASET_KEYS:
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


def known_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every key of a section, and of the sections inside it."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from known_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def validate(model: type[Model], values: Any, origin: str, origins: Mapping[str, str] | None = None) -> Model:
    """Build a section from nested dicts, or raise a UserError with a line for each mistake.

    Args:
        origin: Where the values came from, such as a file's name, which starts each line.
        origins: The same for single keys that came from elsewhere.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            sources = (source for name, source in (origins or {}).items() if f"{name}.".startswith(f"{key}."))
            lines.append(f"{next(sources, origin)}: {_explain(model, key, problem)}")
        raise UserError("\n".join(lines)) from None


def _explain(model: type[BaseModel], key: str, problem: ErrorDetails) -> str:
    """Put one of pydantic's errors in the recipe's terms."""
    value = problem["input"]
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "extra_forbidden":
        if isinstance(value, dict) and value:  # An unknown section is named by its first key.
            key += "." + next(flatten(value), ("", None))[0]
        return f"unknown key {key!r}; {explain_unknown(key, _keys_near(model, key))}"
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "value_error" and isinstance(value, dict):
        return message  # A section's own check names its keys.
    return f"{key}={value!r}: {message[0].lower()}{message[1:]}"


def _keys_near(model: type[BaseModel], key: str) -> list[str]:
    """List the keys that could have been meant by an unknown one: a dataset's own, or else all."""
    if key.startswith(tuple(f"{prefix}." for prefix in DATASET_KEYS)):
        return [f"{key.rpartition('.')[0]}.{name}" for name in DatasetEntry.model_fields]
    return list(_all_keys(model))


def _all_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield what `known_keys` does, and also the keys of sections that may be null."""
    for name, field in model.model_fields.items():
        kinds = get_args(field.annotation) if isinstance(field.annotation, UnionType) else [field.annotation]
        sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        for section in sections:
            yield from _all_keys(section, f"{prefix}{name}.")
        if not sections:
            yield prefix + name
