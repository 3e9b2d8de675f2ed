"""Read the rows of a CSV, TSV or JSON Lines file, as spreadsheets and scripts save them."""

import csv
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice, tee, zip_longest
from pathlib import Path
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.packing.media_files import has_extension
from data_tools.shards.mapping import MAX_FIELD_BYTES
from data_tools.util.files import open_text, parse_json

MAX_TITLE_LINES = 20
# The header decides among these. `csv.Sniffer` fails on a title, on a single column and on a short row.
_SEPARATORS = "\t,;|"
# Rows have their own limits, and `csv`'s limit for a cell is less than one base64 frame.
csv.field_size_limit(sys.maxsize)

# A line's number, from 1, and its text.
Line = tuple[int, str]
# A row's line number, and its cells by lower-case column name, or the reason why it cannot be read.
Row = tuple[int, dict[str, Any] | BadSample]


def column_name(text: str) -> str:
    """Normalize a column's name, so that letter case and stray spaces do not matter."""
    return text.strip().lower()


def read_rows(
    path: Path, known: Sequence[str], columns: Sequence[str] = (), role: str = "media"
) -> Iterator[Row]:
    """Yield the rows of a table, without blank ones.

    Args:
        path: A CSV, TSV or JSON Lines file.
        known: Column names by which the header is found. Any lines above it are a title.
        columns: The names of all the columns, for a table without a header.
        role: The field that a `known` column gives, for the message if there is none.
    """
    rest = dropwhile(lambda line: not line[1].strip(), _lines(path))
    head = list(islice(rest, MAX_TITLE_LINES + 1))
    first = head[0][1].lstrip() if head else ""
    if first.startswith("[") and path.suffix.lower() in (".json", ".jsonl"):
        raise UserError(f"{path}: is one JSON list; save it as JSON Lines, with one object on each line")
    if first.startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson"):
        return ((number, json_row(text)) for number, text in chain(head, rest) if text.strip())
    if not first:
        raise UserError(f"{path}: is empty")
    if columns:
        separator = min(_SEPARATORS, key=lambda mark: abs(len(_header_cells(first, mark)) - len(columns)))
        return _csv_rows(chain(head, rest), separator, list(map(column_name, columns)))
    position, separator, names = _find_header(path, head, known, role)
    return _csv_rows(chain(head[position + 1 :], rest), separator, names)


def quoted_cells(line: str, separator: str) -> list[str]:
    """Split one line as CSV. A line that is not valid CSV is one cell."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def check_renamed_columns(path: Path, renamed: Iterable[str], seen: Collection[str]) -> None:
    """Refuse a `--field` that names a column which no row of the table had."""
    for column in renamed:
        if column not in seen:
            raise UserError(f"{path}: has no column {column!r}, which --field names")


def _lines(path: Path) -> Iterator[Line]:
    """Yield every line with its ending. Blank ones are kept, as they may lie inside a quoted cell."""
    with open_text(path) as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_FIELD_BYTES + 1), ""), 1):
            if len(text) > MAX_FIELD_BYTES:
                raise UserError(f"{path}, row {number}: over the {MAX_FIELD_BYTES >> 20} MiB limit for a row")
            yield number, text


def json_row(text: str) -> dict[str, Any] | BadSample:
    """Parse one line of JSON Lines, or return the reason why it is not a row."""
    try:
        row = parse_json(text.lstrip("\ufeff"), "its line")
    except UserError as error:
        return BadSample(str(error).removeprefix("its line: "))
    return named_cells(row)


def named_cells(row: Any) -> dict[str, Any] | BadSample:
    """Return a JSON object with its keys as column names, or the reason why it is not a row."""
    if not isinstance(row, dict):
        return BadSample("expected a JSON object")
    named = {column_name(name): value for name, value in row.items()}
    return named if len(named) == len(row) else BadSample("two keys differ only in case")


def _header_cells(text: str, separator: str) -> list[str]:
    """Read a line as if it were the header."""
    return list(map(column_name, quoted_cells(text, separator)))


def _find_header(path: Path, head: list[Line], known: Sequence[str], role: str) -> tuple[int, str, list[str]]:
    """Find the first line with a `known` column, and return its position, separator and column names."""
    readings = [
        (position, separator, _header_cells(text, separator))
        for position, (_, text) in enumerate(head)
        for separator in _SEPARATORS
    ]
    headers = [reading for reading in readings if set(reading[2]) & set(known)]
    if not headers:
        raise UserError(
            f"{path}: no header has a column of files named {' or '.join(known[:4])}; the first row is "
            f"{head[0][1].strip()[:100]!r}.\n"
            f"Name that column with --field {role}=COLUMN, or all of them with --columns"
        )
    # Several named columns beat one, which may be a title such as "Video". Then the first, widest line wins.
    position, separator, names = max(
        headers, key=lambda header: (sum(map(bool, header[2])) > 1, -header[0], len(header[2]))
    )
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{path}, row {head[position][0]}: two columns are named {name!r}")
    return position, separator, names


def _csv_rows(lines: Iterator[Line], separator: str, names: list[str]) -> Iterator[Row]:
    """Name the cells of each row below the header."""
    keys = [name or f"column {number}" for number, name in enumerate(names, 1)]
    keys[0] = names[0]  # A first column without a name is a data frame's row number, and is dropped.
    for number, raw_cells in _split_rows(lines, separator, len(names)):
        cells = [cell.strip() for cell in raw_cells]
        if not any(cells) or [column_name(cell.lstrip("\ufeff")) for cell in cells] == names:
            continue  # The header comes again where files were joined.
        if any(cells[len(names) :]):
            cause = f"has {len(cells)} cells for {len(names)} columns; quote those that hold {separator!r}"
            yield number, BadSample(cause)
        else:
            yield number, {key: cell for key, cell in zip_longest(keys, cells, fillvalue="") if key}


def _split_rows(lines: Iterator[Line], separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Split lines into cells. A quoted cell may span lines.

    One `csv.reader` over the whole file would let a stray quote, which scripts write as plain text, swallow
    the rows after it. So it reads ahead for one row at a time, and a row that it refuses is split plainly.
    """
    while line := next(lines, None):
        number, text = line
        cells = text.split(separator)
        if '"' in text:
            lines, ahead = tee(lines)
            row_lines = chain([text], _until_next_row(ahead, separator, width))
            try:
                cells = next(csv.reader(row_lines, delimiter=separator, skipinitialspace=True, strict=True))
                lines = ahead
            except csv.Error:
                cells = [re.sub(r'^"([^"]*)"$', r"\1", cell.strip()) for cell in cells]
        yield number, cells


def _until_next_row(lines: Iterator[Line], separator: str, width: int) -> Iterator[str]:
    """Yield the lines that a quoted cell may run on to: those before the next that looks like a row."""
    size = 0
    for _, text in lines:
        size += len(text)
        if size > MAX_FIELD_BYTES or _is_row(text.split(separator), width):
            return
        yield text


def _is_row(cells: list[str], width: int) -> bool:
    """Tell whether a line has every column, and a media file's name that no closing quote comes before."""
    for position, cell in enumerate(cells):
        if "." in cell and has_extension(cell.strip()):
            return len(cells) == width and "".join(cells[:position]).count('"') % 2 == 0
    return False
