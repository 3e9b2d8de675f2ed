"""Define a table's row, whatever the format of its file."""

from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.util.files import parse_json

# A row's number, and its cells by lower-case column name, or the reason why it cannot be read.
Row = tuple[int, dict[str, Any] | BadSample]


def column_name(text: str) -> str:
    """Normalize a column's name, so that letter case and stray spaces do not matter."""
    return text.strip().lower()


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
