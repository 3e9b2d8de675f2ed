"""Stream the rows of a JSON list, a JSON Lines file, or a Parquet or Arrow file."""

from collections.abc import Iterator
from typing import TextIO

from data_tools.errors import UserError
from data_tools.sources.table import columnar
from data_tools.sources.table.cells import Row, json_row, named_cells
from data_tools.sources.table.rows import first_characters, open_table
from data_tools.storage.location import Location
from data_tools.util.files import as_text
from data_tools.util.json_stream import MAX_ENTRY_LENGTH, list_entries


def read_rows(path: Location) -> Iterator[Row]:
    """Yield each row with its number from 1. In JSON Lines, that is the number of its line."""
    with open_table(path) as raw:
        if columnar.is_columnar(path.name, raw.peek(8)):
            yield from columnar.read_rows(raw, path, {})
            return
        is_list = first_characters(raw).startswith(b"[")
        with as_text(raw, path) as file:
            if is_list:
                yield from enumerate(map(named_cells, list_entries(file, path)), 1)
            else:
                yield from _json_lines(file, path)


def _json_lines(file: TextIO, path: Location) -> Iterator[Row]:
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
