"""Read a table's rows in any format. CSV and TSV are read here, as spreadsheets and scripts save them."""

import csv
import io
import re
import sys
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, dropwhile, islice, tee, zip_longest
from typing import TextIO

from data_tools.errors import BadSample, UserError
from data_tools.packing.media_files import has_extension
from data_tools.shards.mapping import MAX_FIELD_BYTES
from data_tools.sources.table import columnar, headless, json_tables
from data_tools.sources.table.cells import Row, column_name, json_row
from data_tools.sources.table.finding import suffix_of
from data_tools.storage.location import Location
from data_tools.storage.seekable import open_seekable
from data_tools.util.compression import decompressed
from data_tools.util.files import as_text, parse_json, too_large
from data_tools.util.json_stream import list_entries

MAX_OBJECT_BYTES = 256 << 20
MAX_TITLE_LINES = 20
# The header decides among these. `csv.Sniffer` fails on a title, on a single column and on a short row.
_SEPARATORS = "\t,;|"
# Rows have their own limits, and `csv`'s limit for a cell is less than one base64 frame.
csv.field_size_limit(sys.maxsize)

# A line's number, from 1, and its text.
Line = tuple[int, str]


@contextmanager
def open_table(path: Location) -> Iterator[io.BufferedReader]:
    """Open a local or remote file, which may be compressed."""
    with open_seekable(path) as raw, decompressed(raw, path) as plain:
        yield plain


def first_characters(raw: io.BufferedReader) -> bytes:
    """Return how a text starts, without white space or a byte-order mark, in UTF-8 or UTF-16."""
    return raw.peek(1)[:1024].translate(None, b" \t\r\n\0\xef\xbb\xbf\xfe\xff")


def read_rows(
    path: Location,
    known: Sequence[str],
    columns: Sequence[str] = (),
    role: str = "media",
    class_names: columnar.ClassNames | None = None,
) -> Generator[Row, None, None]:
    """Yield the rows of a table, without blank ones. In text, a row's number is that of its line.

    Args:
        path: A CSV, TSV, JSON, JSON Lines, Parquet or Arrow file, or a list of paths.
        known: Column names by which the header is found. Any lines above it are a title.
        columns: The names of all the columns, for a table without a header.
        role: The field that a `known` column gives, for the message if there is none.
        class_names: Is filled with the names that the file lists for the numbers in its columns.
    """
    with open_table(path) as raw:
        if columnar.is_columnar(path.name, raw.peek(8)):
            yield from columnar.read_rows(raw, path, {} if class_names is None else class_names)
            return
        start = first_characters(raw)
        with as_text(raw, path) as file:
            if re.match(rb'\[[]{["]', start):
                yield from json_tables.list_rows(list_entries(file, path), columns, path)
            elif start and suffix_of(path.name) == ".json":
                yield from _json_rows(file, path, known, columns)
            else:
                yield from _text_rows(_lines(file, path), path, known, columns, role)


def _json_rows(file: TextIO, path: Location, known: Sequence[str], columns: Sequence[str]) -> Iterator[Row]:
    """Read a `.json` file that is no list of rows: either JSON Lines, or one object."""
    text = file.read(MAX_OBJECT_BYTES + 1)
    if re.match(r"\s*\{[^\n]*\}[ \t]*\n\s*\{", text):
        lines = chain(
            io.StringIO(text + file.readline(MAX_FIELD_BYTES)), (line for _, line in _lines(file, path))
        )
        return ((number, json_row(line)) for number, line in enumerate(lines, 1) if line.strip())
    if len(text) > MAX_OBJECT_BYTES:
        raise too_large(path, MAX_OBJECT_BYTES)
    whole = parse_json(text, path)
    if not isinstance(whole, dict):
        raise UserError(f"{path}: expected a list of rows, or an object")
    return json_tables.object_rows(whole, known, columns, path)


def _text_rows(
    lines: Iterator[Line], path: Location, known: Sequence[str], columns: Sequence[str], role: str
) -> Iterator[Row]:
    """Read JSON Lines, or separated values with or without a header."""
    rest = dropwhile(lambda line: not line[1].strip(), lines)
    head = list(islice(rest, MAX_TITLE_LINES + 1))
    first = head[0][1].lstrip() if head else ""
    if first.startswith("{") or suffix_of(path.name) in (".jsonl", ".ndjson"):
        return ((number, json_row(text)) for number, text in chain(head, rest) if text.strip())
    if not first:
        raise UserError(f"{path}: is empty")
    lists_media = bool(known) and role == "media"
    if columns:
        separator = min(_SEPARATORS, key=lambda mark: abs(len(_header_cells(first, mark)) - len(columns)))
        has_spaces = separator not in first or headless.separator_after_path(first) == " "
        if lists_media and len(columns) > 1 and has_spaces:
            return headless.named_rows(_cells(chain(head, rest), " ", len(columns)), columns, path)
        return _csv_rows(chain(head, rest), separator, list(map(column_name, columns)))
    header = _find_header(path, head, known)
    if header:
        position, separator, names = header
        if separator == " ":
            return headless.named_rows(
                _cells(chain(head[position + 1 :], rest), " ", len(names)), names, path
            )
        return _csv_rows(chain(head[position + 1 :], rest), separator, names)
    start = _first_path(head) if lists_media else None
    if start:
        position, separator = start
        return headless.named_rows(_cells(chain(head[position:], rest), separator, 2), (), path)
    raise UserError(
        f"{path}: no header has a column of files named {' or '.join(known[:4])}; the first row is "
        f"{first.strip()[:100]!r}.\n"
        f"Name that column with --field {role}=COLUMN, or all of them with --columns"
    )


def quoted_cells(line: str, separator: str) -> list[str]:
    """Split one line as CSV. A line that is not valid CSV is one cell."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def check_renamed_columns(path: object, renamed: Iterable[str], seen: Collection[str]) -> None:
    """Refuse a `--field` that names a column which no row of the table had."""
    for column in renamed:
        if column not in seen:
            raise UserError(f"{path}: has no column {column!r}, which --field names")


def _lines(file: TextIO, path: Location) -> Iterator[Line]:
    """Yield every line with its ending. Blank ones are kept, as they may lie inside a quoted cell."""
    for number, text in enumerate(iter(lambda: file.readline(MAX_FIELD_BYTES + 1), ""), 1):
        if len(text) > MAX_FIELD_BYTES:
            raise UserError(f"{path}, row {number}: over the {MAX_FIELD_BYTES >> 20} MiB limit for a row")
        yield number, text


def _header_cells(text: str, separator: str) -> list[str]:
    """Read a line as if it were the header."""
    return list(map(column_name, quoted_cells(text, separator)))


def _find_header(path: Location, head: list[Line], known: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """Find the first line with a `known` column, and return its position, separator and column names."""
    readings = [
        (position, separator, _header_cells(text, separator))
        for position, (_, text) in enumerate(head)
        for separator in _SEPARATORS
    ]
    readings += [
        (position, " ", text.lower().split())
        for position, (_, text) in enumerate(head[:1])
        if re.fullmatch(r"\w+ +(label|class|caption)\s*", text, re.IGNORECASE)
    ]
    headers = [
        (position, separator, names)
        for position, separator, names in readings
        if any(name in known or ("file_name" in known and name.endswith("_file_name")) for name in names)
        # In a list without a header, "video" may be a label.
        and not any(headless.names_file(name) and name not in known for name in names)
    ]
    if not headers:
        return None
    # Several named columns beat one, which may be a title such as "Video". Then the first, widest line wins.
    position, separator, names = max(
        headers, key=lambda header: (sum(map(bool, header[2])) > 1, -header[0], len(header[2]))
    )
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{path}, row {head[position][0]}: two columns are named {name!r}")
    return position, separator, names


def _first_path(head: list[Line]) -> tuple[int, str] | None:
    """Find where a list without a header starts, and return that line's position and its separator.

    Only comments, and lines that an empty one sets apart, are passed over. Others may be an unknown header.
    """
    is_set_apart = True
    for position, (_, text) in enumerate(head):
        is_comment = text.startswith(("# ", "sep="))
        marks = [
            mark for mark in _SEPARATORS if mark in text and headless.names_file(quoted_cells(text, mark)[-1])
        ]
        separator = headless.separator_after_path(text)
        if separator and not is_comment:
            return (position, marks[0] if marks else separator) if is_set_apart else None
        is_set_apart = is_comment or not text.strip(f"{_SEPARATORS} \n")
    return None


def _cells(lines: Iterator[Line], separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Split the lines of a list without a header, leaving out blank ones."""
    rows: Iterator[tuple[int, list[str]]]
    if separator == " ":
        rows = ((number, headless.split_at_spaces(text, width)) for number, text in lines)
    else:
        rows = _split_rows(lines, separator, width)
    for number, cells in rows:
        if any(map(str.strip, cells)):
            yield number, [cell.strip() for cell in cells]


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
