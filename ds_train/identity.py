"""Compare the keys that fix a run's loss curve."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Changes = dict[str, tuple[Any, Any]]


def changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Changes:
    """A key that the checkpoint lacks is newer than it, and its default keeps the older behaviour."""
    return {
        key: (saved[key], value)
        for key, value in now.items()
        if saved.get(key, value) != value and not _has_moved(saved[key], value)
    }


def _has_moved(before: Any, now: Any) -> bool:
    """Another cluster mounts the same first weights somewhere else."""
    are_paths = all(isinstance(value, str) and value.startswith("/") for value in (before, now))
    return are_paths and Path(before).name == Path(now).name and not os.access(before, os.F_OK)


def table(changed: Changes, before: str, after: str) -> str:
    rows = [("key", before, after), *((key, str(old), str(new)) for key, (old, new) in changed.items())]
    key_width, old_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"  {key:{key_width}}  {old:{old_width}}  {new}" for key, old, new in rows)
