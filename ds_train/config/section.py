"""The base of every group of recipe keys."""

from typing import Any, NamedTuple

from pydantic import (
    BaseModel,
    ConfigDict,
)


class Section(BaseModel):
    """A group of recipe keys: an immutable pydantic model that refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


class IgnoredKeys(NamedTuple):
    """Keys that have no effect in a recipe, because of another key's value."""

    keys: tuple[str, ...]
    """Their full names, such as `optim.gamma`."""
    because_of: str
    """The key whose value switches them off."""
    remedy: str
    """The setting that would give them an effect, such as `optim.schedule=step`."""


def check_heads(key: str, section: Any) -> None:
    """Raise ValueError unless the `width` of the section named `key` is a multiple of its `heads`."""
    if section.width % section.heads:
        raise ValueError(f"{key}.width ({section.width}) must be a multiple of {key}.heads ({section.heads})")
