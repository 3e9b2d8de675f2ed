"""Stream the rows of a Parquet or Arrow file, and read the class names that Hugging Face saves in it."""

import io
import json
from collections.abc import Iterator
from typing import Any

from data_tools.errors import UserError, first_line
from data_tools.sources.table.cells import Row, column_name, named_cells

SUFFIXES = (".parquet", ".pq", ".parq", ".arrow", ".arrows", ".feather")
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
# Few, because a row may hold pictures.
_BATCH_ROWS = 64
_BUFFER_BYTES = 8 << 20

# The names of the numbers in each column, or at a dotted path inside one, such as `objects.category`.
ClassNames = dict[str, list[str]]


def is_columnar(name: str, head: bytes) -> bool:
    """Tell from a file's name or its first bytes whether it is Parquet or Arrow."""
    return name.lower().endswith(SUFFIXES) or head.startswith((b"PAR1\x15", _ARROW_FILE, _ARROW_STREAM))


def read_rows(file: io.BufferedReader, origin: object, class_names: ClassNames) -> Iterator[Row]:
    """Yield each row with its number from 1. `class_names` is filled in before the first."""
    import pyarrow as pa  # Slow to import, and most commands do without it.

    is_arrow = file.peek(8).startswith((_ARROW_FILE, _ARROW_STREAM))
    try:
        schema, batches = _arrow_batches(file) if is_arrow else _parquet_batches(file)
        saved = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        class_names.update(_class_names(saved.get("info", {}).get("features"), ""))
        yield from enumerate((named_cells(row) for batch in batches for row in _plain_rows(batch)), 1)
    except (pa.ArrowException, OSError, ValueError, KeyError, AttributeError, RecursionError) as error:
        kind = "Arrow" if is_arrow else "Parquet"
        raise UserError(f"{origin}: is not a readable {kind} file: {first_line(error)}") from None


def _parquet_batches(file: io.BufferedReader) -> tuple[Any, Iterator[Any]]:
    """Return a Parquet file's schema and its batches. Only a page of each column is in memory at a time."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    return table.schema_arrow, table.iter_batches(_BATCH_ROWS, use_threads=False)


def _arrow_batches(file: io.BufferedReader) -> tuple[Any, Iterator[Any]]:
    """Return the schema and batches of an Arrow stream, as `save_to_disk` writes, or of a Feather file."""
    import pyarrow.ipc

    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if file.peek(8).startswith(_ARROW_FILE):
        table = pyarrow.ipc.open_file(file, options=options)
        stored = map(table.get_batch, range(table.num_record_batches))
    else:
        stored = table = pyarrow.ipc.open_stream(file, options=options)
    batches = (batch.slice(at, _BATCH_ROWS) for batch in stored for at in range(0, len(batch), _BATCH_ROWS))
    return table.schema, batches


def _plain_rows(batch: Any) -> Iterator[dict[str, Any]]:
    """Yield a batch's rows as JSON would hold them, except that bytes stay bytes."""
    import pyarrow as pa

    for position, column in enumerate(batch.schema):
        if column.type == pa.float32():  # Through its text, 0.7 stays 0.7 and does not become 0.69999999.
            widened = batch.column(position).cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(position, column.name, widened)
    for row in batch.to_pylist(maps_as_pydicts="strict"):
        yield {name: _as_json(cell) for name, cell in row.items() if not name.startswith("__index_level_")}


def _as_json(value: Any) -> Any:
    """Convert one value. Nulls in objects are dropped, as Parquet gives each the keys of all the others."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_as_json, value))
    return value if isinstance(value, str | int | float | bytes | None) else str(value)


def _class_names(feature: Any, path: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the path and the names of each ClassLabel in Hugging Face's description of some columns."""
    if isinstance(feature, list):
        for item in feature:
            yield from _class_names(item, path)
    elif not isinstance(feature, dict):
        return
    elif feature.get("_type") == "ClassLabel":
        if isinstance(feature.get("names"), list):
            yield path, list(map(str, feature["names"]))
    elif isinstance(feature.get("_type"), str):
        yield from _class_names(feature.get("feature"), path)
    else:
        for name, item in feature.items():
            yield from _class_names(item, f"{path}.{name}" if path else column_name(name))
