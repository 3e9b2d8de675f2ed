"""Stream the rows of a JSON list, a JSON Lines file or a Parquet file."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from data_tools.errors import UserError, first_line
from data_tools.sources.table.rows import Row, json_row, named_cells
from data_tools.util.files import open_text
from data_tools.util.json_stream import MAX_ENTRY_LENGTH, list_entries

# Whitespace and byte-order marks, in UTF-8 or UTF-16.
_LEADING_BYTES = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
# Few, because a row may hold pictures.
_PARQUET_BATCH_ROWS = 64
_PARQUET_BUFFER_BYTES = 1 << 20


def read_rows(path: Path) -> Iterator[Row]:
    """Yield each row with its number from 1. In JSON Lines, that is the number of its line."""
    if path.suffix.lower() in (".parquet", ".pq"):
        yield from enumerate(map(named_cells, _parquet_rows(path)), 1)
        return
    try:
        with open_text(path, is_gzipped=path.suffix.lower() == ".gz") as file:
            start = file.buffer.peek(1).lstrip(_LEADING_BYTES)  # type: ignore[attr-defined]
            if start.startswith(b"["):
                yield from enumerate(map(named_cells, list_entries(file, path)), 1)
            else:
                yield from _json_lines(file, path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: is not a whole gzip file: {error}") from None


def _json_lines(file: TextIO, path: Path) -> Iterator[Row]:
    """Yield the row on each line that is not blank."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ENTRY_LENGTH + 1), ""), 1):
        if len(line) > MAX_ENTRY_LENGTH:
            raise UserError(f"{path}, row {number}: over the {MAX_ENTRY_LENGTH >> 20} MiB limit for a row")
        if line.rstrip() == "{":
            raise UserError(
                f"{path}, row {number}: an object spans several lines; "
                "save the rows as one JSON list, or with one object on each line"
            )
        if line.strip():
            yield number, json_row(line)


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Parquet file."""
    import pyarrow.parquet  # Slow to import, and no other command needs it.

    with path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
            for batch in table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    yield {name: _as_json(cell) for name, cell in row.items()}
        except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
            raise UserError(f"{path}: is not a readable Parquet file: {first_line(error)}") from None


def _as_json(value: Any) -> Any:
    """Convert a Parquet value to what JSON would hold, except that bytes stay bytes.

    Nulls in objects are dropped, since Parquet gives every object of a column the keys of all the others.
    """
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_as_json, value))
    return value if isinstance(value, str | int | float | bytes | None) else str(value)
