"""Compare the keys that fix a run's loss curve."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ds_train.recipe.registry import recipe_type

Changes = dict[str, tuple[Any, Any]]


def changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Changes:
    """Return the saved and the present value of each key that differs.

    A key that the checkpoint lacks is newer than it, and its default stands for the older behaviour.
    """
    changed = {}
    for key, value in now.items():
        before = saved[key] if key in saved else _default(recipe_type(now["task"]), key, otherwise=value)
        if before != value and not _has_moved(before, value):
            changed[key] = (before, value)
    return changed


def _default(section: Any, key: str, otherwise: Any) -> Any:
    """Return a dotted key's default in a recipe class, as it would be saved, or else `otherwise`."""
    name, _, rest = key.partition(".")
    field = getattr(section, "model_fields", {}).get(name)
    if field is None:
        return otherwise
    if field.is_required():
        return _default(field.annotation, rest, otherwise)
    adapter = TypeAdapter(field.rebuild_annotation())
    value = adapter.dump_python(
        adapter.validate_python(field.get_default(call_default_factory=True)), mode="json"
    )
    for part in rest.split(".") if rest else ():
        if not isinstance(value, dict) or part not in value:
            return otherwise
        value = value[part]
    return value


def _has_moved(before: Any, now: Any) -> bool:
    """Whether two paths name the same file on two clusters: the name is kept, and the old path is gone."""
    are_paths = all(isinstance(value, str) and value.startswith("/") for value in (before, now))
    return are_paths and Path(before).name == Path(now).name and not os.access(before, os.F_OK)


def table(changed: Changes, before: str, after: str) -> str:
    """Format changed keys as a table, whose columns of values are headed `before` and `after`."""
    rows = [("key", before, after), *((key, str(old), str(new)) for key, (old, new) in changed.items())]
    key_width, old_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"  {key:{key_width}}  {old:{old_width}}  {new}" for key, old, new in rows)
