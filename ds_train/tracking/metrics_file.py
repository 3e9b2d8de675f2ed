"""metrics.jsonl: one JSON object per line, in which no step is ever repeated."""

import json
import math
import os
from pathlib import Path
from typing import Any

from data_tools.files import naming


def finite_or_none(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: finite_or_none(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    def __init__(self, path: Path, resumed_step: int, evaluates_again: bool = False) -> None:
        """Drops the rows that are about to be written again, and a line cut by a kill."""
        self._path, self._file = path, path.open("a+b")
        self._file.seek(0)
        kept = 0
        for line in self._file:
            step = _step_of(line)
            is_evaluation = evaluates_again and step == resumed_step and b'"eval/' in line
            if not line.endswith(b"\n") or step > resumed_step or is_evaluation:
                break
            kept += len(line)
        self._file.seek(kept)
        self._file.truncate()

    def write(self, row: dict[str, Any]) -> None:
        with naming(self._path):
            self._file.write(json.dumps(finite_or_none(row)).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        with naming(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with naming(self._path):
            self._file.close()


def _step_of(line: bytes) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0  # Not ours to remove.
