"""metrics.jsonl: one JSON object per line, in which no step is ever repeated."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_tools.util.files import naming

_LONGEST_ROW = 16 << 20


def finite_or_none(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None, in a number or in nested dicts."""
    if isinstance(value, dict):
        return {key: finite_or_none(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_rows(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """Yield the rows of a metrics.jsonl that a job may be writing. A missing file has none.

    Lines that are not rows, such as one that a kill has cut, are passed over.

    Args:
        last_bytes: If given, only this much of the file's end is read.
    """
    with suppress(FileNotFoundError), path.open("rb") as file:
        if last_bytes:
            file.seek(max(0, path.stat().st_size - last_bytes))
        while line := file.readline(_LONGEST_ROW):
            with suppress(ValueError, KeyError, TypeError, RecursionError):
                row = json.loads(line, parse_constant=lambda _: None)
                if isinstance(row["step"], int):
                    yield row


class MetricsFile:
    """A run's metrics.jsonl, open for appending."""

    def __init__(self, path: Path, resumed_step: int, aside: Path, evaluates_again: bool = False) -> None:
        """Open the file, after moving out the rows that will be written again and a line cut by a kill.

        Args:
            aside: The folder that gets those rows, in a file of the same name.
            evaluates_again: Whether that goes for the resumed step's evaluation too.
        """
        self._path = path
        self._file = path.open("a+b")
        self._file.seek(0)
        kept = 0  # Bytes.
        while line := self._file.readline(_LONGEST_ROW):
            step = _step_of(line)
            is_evaluation = evaluates_again and step == resumed_step and b'"eval/' in line
            is_cut = not line.endswith(b"\n") and len(line) < _LONGEST_ROW
            if is_cut or step > resumed_step or is_evaluation:
                self._file.seek(kept)
                self._copy_rest(aside / path.name)
                break
            kept += len(line)
        self._file.seek(kept)
        self._file.truncate()

    def _copy_rest(self, target: Path) -> None:
        """Append everything from the current position to `target`, and flush it to disk."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with naming(target), target.open("ab") as copy:
            shutil.copyfileobj(self._file, copy)
            copy.flush()
            os.fsync(copy.fileno())

    def write(self, row: dict[str, Any]) -> None:
        """Append one row, where readers see it at once."""
        with naming(self._path):
            self._file.write(json.dumps(finite_or_none(row)).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        """Flush the rows so far to disk."""
        with naming(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with naming(self._path):
            self._file.close()


def _step_of(line: bytes) -> int:
    """Return a row's step, or 0 for a line that is not a row."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0  # Not ours to remove.
