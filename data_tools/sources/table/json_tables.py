"""Read the rows of a table that is one JSON value: a list, or an object in one of the usual shapes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.sources.table import headless
from data_tools.sources.table.cells import Row, column_name, named_cells


def list_rows(items: Iterable[Any], columns: Sequence[str], origin: object) -> Iterator[Row]:
    """Yield the rows of a list of objects, of paths, or of lists such as [path, label]."""
    items = iter(items)
    head = list(islice(items, 1))
    numbered = enumerate(chain(head, items), 1)
    if not head or not isinstance(head[0], str | list):
        return ((number, named_cells(item)) for number, item in numbered)
    cells = ((number, item if isinstance(item, list) else [item]) for number, item in numbered)
    return headless.named_rows(cells, columns, origin)


def object_rows(
    whole: dict[str, Any], known: Sequence[str], columns: Sequence[str], origin: object
) -> Iterator[Row]:
    """Yield the rows of an object that maps paths or ids to their values, holds columns, or wraps a list.

    Args:
        whole: The object.
        known: The names that a column of files may have.
        columns: The user's names for the keys and the values of a map.
        origin: The file, for messages.
    """
    values = list(whole.values())
    if any(map(headless.names_file, islice(whole, 1))):
        if all(isinstance(value, dict) for value in values):
            return list_rows(({"media": path, **value} for path, value in whole.items()), (), origin)
        return list_rows(map(list, whole.items()), columns, origin)
    if {"images", "annotations"} <= whole.keys():
        raise UserError(f"{origin}: is in COCO's format; use `pack coco`")
    if _has_column(whole, known) and not any(_is_list_of_objects(value) for value in values):
        return _column_rows(whole)
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        return list_rows(whole["data"], list(map(str, whole["columns"])), origin)
    if values and all(isinstance(value, dict) and _has_column(value, known) for value in values):
        return list_rows(({"id": name, **value} for name, value in whole.items()), (), origin)
    lists = [name for name, value in whole.items() if isinstance(value, list) and value]
    tables = [
        name for name in lists if _is_list_of_objects(whole[name]) and _has_column(whole[name][0], known)
    ]
    if len(tables or lists) != 1:
        raise UserError(f"{origin}: expected one list of rows, and its keys are {list(whole)[:10]}")
    return list_rows(whole[(tables or lists)[0]], columns, origin)


def _has_column(row: dict[str, Any], known: Sequence[str]) -> bool:
    return any(column_name(name) in known for name in row)


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _column_rows(whole: dict[str, Any]) -> Iterator[Row]:
    """Yield the rows of columns that are lists, or objects as pandas saves them. Anything else is one row."""
    kinds = set(map(type, whole.values()))
    if kinds not in ({list}, {dict}):
        yield 1, named_cells(whole)
        return
    by_row = {name: dict(enumerate(cells)) if kinds == {list} else cells for name, cells in whole.items()}
    for number, key in enumerate(dict.fromkeys(chain(*by_row.values())), 1):
        short = [name for name, cells in by_row.items() if key not in cells]
        if short:
            yield number, BadSample(f"the column {short[0]!r} is shorter than the others")
        else:
            yield number, named_cells({name: cells[key] for name, cells in by_row.items()})
