"""Rows of a CSV, TSV or JSON Lines file, as spreadsheets and scripts save them."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.packing.media_files import has_extension
from data_tools.shards.mapping import MAX_FIELD_BYTES
from data_tools.util.files import open_text, parse_json

MAX_TITLE_LINES = 20
_SEPARATORS = "\t,;|"

Line = tuple[int, str]
# Column names are in lower case. A row that cannot be read is its error.
Row = tuple[int, dict[str, Any] | BadSample]


def column_name(text: str) -> str:
    return text.strip().lower()


def read_rows(
    path: Path, known: Sequence[str], columns: Sequence[str] = (), role: str = "media"
) -> Iterator[Row]:
    """The header is the first line with a `known` column, unless `columns` stands in for it."""
    lines = _lines(path)
    head = deque(islice(dropwhile(lambda line: not line[1].strip(), lines), MAX_TITLE_LINES + 1))
    first = head[0][1].lstrip() if head else ""
    if first.startswith("[") and path.suffix.lower() in (".json", ".jsonl"):
        raise UserError(f"{path}: is one JSON list; save it as JSON Lines, with one object on each line")
    if first.startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson"):
        return _json_rows(_drain(head, lines))
    if not first:
        raise UserError(f"{path}: is empty")
    if columns:
        separator = min(_SEPARATORS, key=lambda mark: abs(len(_cells(first, mark)) - len(columns)))
        return _Table(head, lines, separator, list(map(column_name, columns))).rows()
    return _Table(head, lines, *_header(path, head, known, role)).rows()


def _lines(path: Path) -> Iterator[Line]:
    with open_text(path) as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_FIELD_BYTES + 1), ""), 1):
            if len(text) > MAX_FIELD_BYTES:
                raise UserError(f"{path}, row {number}: over the {MAX_FIELD_BYTES >> 20} MiB limit for a row")
            yield number, text


def _drain(waiting: deque[Line], rest: Iterator[Line]) -> Iterator[Line]:
    """Lines may be put back into `waiting` at any time."""
    while line := waiting.popleft() if waiting else next(rest, None):
        yield line


def _json_rows(lines: Iterator[Line]) -> Iterator[Row]:
    for number, text in lines:
        if text.strip():
            try:
                row = parse_json(text.lstrip("\ufeff"), "its line")
            except UserError as error:
                yield number, BadSample(str(error).removeprefix("its line: "))
                continue
            if not isinstance(row, dict):
                yield number, BadSample("expected a JSON object")
            else:
                named = {column_name(name): value for name, value in row.items()}
                yield number, named if len(named) == len(row) else BadSample("two keys differ only in case")


def _cells(text: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _header(path: Path, head: deque[Line], known: Sequence[str], role: str) -> tuple[str, list[str]]:
    """The separator and the column names. Takes the lines up to the header out of `head`."""
    options = [
        (at, mark, names)
        for at, (_, text) in enumerate(head)
        for mark in _SEPARATORS
        if set(names := list(map(column_name, _cells(text, mark)))) & set(known)
    ]
    if not options:
        raise UserError(
            f"{path}: no header has a column of files named {' or '.join(known[:4])}; the first row is "
            f"{head[0][1].strip()[:100]!r}.\n"
            f"Name that column with --field {role}=COLUMN, or all of them with --columns"
        )
    # A title that is just "Video" has fewer cells than the header below it.
    at, separator, names = max(
        options, key=lambda option: (sum(map(bool, option[2])) > 1, -option[0], len(option[2]))
    )
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}, row {head[at][0]}: two columns are named {repeated[0]!r}")
    for _ in range(at + 1):
        head.popleft()
    return separator, names


class _Table:
    def __init__(self, waiting: deque[Line], rest: Iterator[Line], separator: str, names: list[str]) -> None:
        self._waiting, self._lines = waiting, _drain(waiting, rest)
        self._rest, self._separator, self._names = rest, separator, names
        csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_BYTES))

    def rows(self) -> Iterator[Row]:
        names, mark = self._names, self._separator
        # A first column without a name is a data frame's row number.
        keys = [name or (f"column {at + 1}" if at else "") for at, name in enumerate(names)]
        for number, text in self._lines:
            cells = [cell.strip() for cell in (self._quoted(text) if '"' in text else self._split(text))]
            if not any(cells) or [column_name(cell.lstrip("\ufeff")) for cell in cells] == names:
                continue  # A header comes again where files were joined.
            if any(cells[len(names) :]):
                cause = f"has {len(cells)} cells for {len(names)} columns; quote those that hold {mark!r}"
                yield number, BadSample(cause)
            else:
                cells += [""] * (len(names) - len(cells))
                yield number, {key: cell for key, cell in zip(keys, cells, strict=False) if key}

    def _split(self, text: str) -> list[str]:
        return text.split(self._separator)

    def _quoted(self, text: str) -> list[str]:
        """A quoted cell may span lines. But a quote that a script wrote as text must swallow no row."""
        taken: list[Line] = []

        def lines() -> Iterator[str]:
            yield text
            size = 0
            for line in _drain(self._waiting, self._rest):
                taken.append(line)
                if (size := size + len(line[1])) > MAX_FIELD_BYTES or self._is_row(line[1]):
                    return
                yield line[1]

        try:
            return next(csv.reader(lines(), delimiter=self._separator, skipinitialspace=True, strict=True))
        except csv.Error:
            self._waiting.extendleft(reversed(taken))
            cells = [cell.strip() for cell in self._split(text)]
            return [
                cell[1:-1] if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell for cell in cells
            ]

    def _is_row(self, text: str) -> bool:
        cells = self._split(text)
        # The last line of a caption that comes before the file's name is no row: it closes a quote.
        before = next(
            (cells[:at] for at, cell in enumerate(cells) if "." in cell and has_extension(cell.strip())), None
        )
        return len(cells) == len(self._names) and before is not None and "".join(before).count('"') % 2 == 0
