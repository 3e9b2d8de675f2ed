"""Types for recipe keys, which accept a value as YAML or the command line gives it.

Tasks import them from `ds_train.config`.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PlainSerializer, PlainValidator

from data_tools.errors import UserError
from data_tools.storage.location import Location, locate
from data_tools.storage.remote import Url


def _parse_local_path(path: Any) -> Path:
    """Make a path absolute, and leave its links unresolved."""
    if isinstance(path, bool) or not isinstance(path, str | int | Path) or not str(path).strip():
        raise ValueError("must be a path")
    if "://" in str(path):
        raise ValueError("must be a local path, not a URL")
    return Path(os.path.abspath(Path(str(path)).expanduser()))  # noqa: PTH100


def _parse_location(value: Any) -> Location:
    """Read a location as a URL or an absolute path."""
    try:
        location = locate(value) if isinstance(value, str) and value.strip() else value
    except UserError:
        raise ValueError("must be a path or a plain URL; commands and chained URLs are never run") from None
    return location if isinstance(location, Url) else _parse_local_path(location)


def _parse_interval(value: Any) -> int | str:
    """Read an interval as a number of steps, "dataset" or "N epochs"."""
    text = str(value).strip().lower()
    if text.isdecimal():
        return int(text)
    if text == "dataset":
        return text
    epochs = re.fullmatch(r"([1-9]\d*)? *epochs?", text)
    if not epochs:
        raise ValueError(
            "must be a number of steps, 'epoch', 'N epochs' or 'dataset' (0 means only at the end)"
        )
    return f"{epochs[1] or 1} epochs"


def step_range(text: str) -> range:
    """Return the steps of a `StepRange`, such as "7" or "1001-1020", with both ends included."""
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def _parse_step_range(value: Any) -> str:
    text = re.sub(r" *(-|–|\.\.) *", "-", str(value).strip())
    if not re.fullmatch(r"[1-9]\d*(-\d+)?", text) or not step_range(text):
        raise ValueError("must be a step, or a first and last step such as 1001-1020")
    return text


def _check_steps_or_share(value: float) -> float:
    if value >= 1 and not value.is_integer():
        raise ValueError("must be a share of the run below 1, or a whole number of steps")
    return value


def split_list(value: Any) -> Any:
    """Split the text `1,2,3` or `[1, 2, 3]` into a list, and return any other value unchanged.

    The items stay text, so that a class may be called `no` or `007`.
    """
    if not isinstance(value, str):
        return value
    if not value.lstrip().startswith("["):
        return [part.strip() for part in value.split(",") if part.strip()]
    try:
        return yaml.load(value, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError('must be a list, such as [cat, "dog, brown"]') from None


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


LocalPath = Annotated[Path, BeforeValidator(_parse_local_path)]
"""A file or folder on this machine, made absolute."""

DatasetPath = Annotated[Location, PlainValidator(_parse_location), PlainSerializer(str)]
"""A dataset's folder or URL. A URL is saved and shown without its secrets."""

PathOrUrl = DatasetPath
"""The same for anything else that may be in a store, such as a checkpoint."""

StepRange = Annotated[str, PlainValidator(_parse_step_range)]
"""One step, or a first and a last step such as `1001-1020`."""

Interval = Annotated[int | str, PlainValidator(_parse_interval)]
"""A number of steps, `epoch`, `N epochs`, or `dataset` for the end of each dataset."""

StepsOrShare = Annotated[NonNegativeFloat, AfterValidator(_check_steps_or_share)]
"""A share of the run if it is below 1, and otherwise a number of steps."""

Probability = Annotated[float, Field(ge=0, lt=1)]
"""A number from 0 up to, but not including, 1."""

OneOrMore = BeforeValidator(_as_list)
"""An annotation for a tuple, which lets a single value stand for a list of one."""

Listed = BeforeValidator(split_list)
"""An annotation for a tuple, which also accepts comma-separated text."""
