"""Read what a folder says about its pictures: tables such as `metadata.csv`, and captions beside them."""

import os
import pickle
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.packing import media_files
from data_tools.packing.conditions import is_blank
from data_tools.packing.ids_and_classes import id_text
from data_tools.shards.mapping import MAX_FIELD_BYTES
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.sources.folder_listing import Item, Kind, Listing
from data_tools.sources.table import columnar
from data_tools.sources.table.cells import named_cells
from data_tools.sources.table.columns import Listed
from data_tools.sources.table.finding import TEXT_SUFFIXES, Table, suffix_of
from data_tools.sources.table.records import CAPTION_COLUMNS, Records
from data_tools.sources.table.rows import read_rows
from data_tools.util.files import parse_json, read_text

_CAPTION_SUFFIXES = (".txt", ".caption")
_LIST_NAMES = ("metadata", "captions", "labels")
_MEANT_COLUMNS = {"caption", "label", "class", "mask", *CAPTION_COLUMNS}
_WAY_OUT = "pass --no-metadata to pack the pictures alone"


def read_tables(listing: Listing, records: Records) -> Generator[Skip, None, set[str]]:
    """Add the rows of the folder's tables to its listing, and yield the bad ones.

    Returns:
        The folders of the files that the rows are about, down to the second level.
    """
    by_folder = defaultdict(list)
    for item in listing.loose_files():
        if _is_table(item, records.file_columns):
            by_folder[os.path.dirname(item.path)].append(item)
        elif _is_coco(item.path):
            yield Skip(BAD_ROW, f"{item.path}: annotates these pictures; use `pack coco`, or {_WAY_OUT}")
    tops = set()
    for folder, items in by_folder.items():
        chosen = [item for item in items if _stem(item) == "metadata"] or items
        if len(chosen) > 1:
            raise UserError(
                f"{chosen[0].path} and {chosen[1].path} both describe these pictures; "
                f"use `pack table` with the one that you want, or {_WAY_OUT}"
            )
        listing.add(chosen[0]._replace(kind=Kind.USED))
        rows = records.read(Table(Path(chosen[0].path), Path(folder)))
        first = next(rows, None)
        if first is None:
            raise UserError(f"{chosen[0].path}: has no rows; fill it, or {_WAY_OUT}")
        for row in chain([first], rows):
            if isinstance(row, Skip):
                yield row
            else:
                tops.add("/".join(_add_row(listing, chosen[0], *row).split("/")[:-1][:2]))
    return tops


def _add_row(listing: Listing, table: Item, place: str, listed: Listed) -> str:
    """File a row under its first picture, mark all of its files as used, and return that picture's name."""
    names = []
    for named in (*listed.media, *listed.masks, *listed.extras.values()):
        with suppress(BadSample):  # A missing file is reported when its record is listed.
            for path, _ in media_files.find(named) if isinstance(named, str) else ():
                names.append(listing.name_of(path) or table.name)
                listing.add(Item(Kind.USED, names[-1], os.path.abspath(path)))
    name = names[0] if names else table.name
    listing.add(Item(Kind.ROW, name, place, pickle.dumps(listed)))
    return name


def _stem(item: Item) -> str:
    return os.path.basename(item.name).lower().partition(".")[0]


def _is_table(item: Item, known: Sequence[str]) -> bool:
    """Tell whether a file is `metadata.*`, or another table that gives the pictures captions or labels."""
    suffix = suffix_of(item.name)
    is_list = suffix == ".txt" and _stem(item) in _LIST_NAMES
    if not (suffix in (*TEXT_SUFFIXES, *columnar.SUFFIXES) or is_list) or not os.path.isfile(item.path):
        return False
    if _stem(item) == "metadata" and suffix not in (".json", ".txt"):  # Those may be about the whole set.
        return True
    try:
        with closing(read_rows(Path(item.path), known)) as rows:
            row = next(rows, (0, None))[1]
    except UserError:
        return _stem(item) in _LIST_NAMES and _mentions_pictures(item.path)  # Reading it gives the cause.
    if not isinstance(row, dict) or row.keys().isdisjoint({"media", *known}):
        return _stem(item) in _LIST_NAMES and _mentions_pictures(item.path)
    return _stem(item) == "metadata" or not row.keys().isdisjoint(_MEANT_COLUMNS)


def _head(path: str) -> str:
    with open(path, "rb") as file:
        return file.read(1 << 20).replace(b"\0", b"").decode(errors="replace")


def _mentions_pictures(path: str) -> bool:
    head = _head(path).lower()
    return any(f".{extension}" in head for extension in ("jpg", "jpeg", "png", "webp", "gif", "mp4"))


def _is_coco(path: str) -> bool:
    if suffix_of(path) != ".json" or not os.path.isfile(path):
        return False
    head = _head(path)
    return '"images"' in head and '"file_name"' in head


def sidecar_fields(files: Sequence[Item], *, needs_caption: bool) -> tuple[dict[str, Any], list[Item]]:
    """Read the `.txt` and `.json` files that share a picture's name.

    Returns:
        Their fields, and the files that gave none.
    """
    fields: dict[str, Any] = {}
    unused = []
    for file in files:
        suffix = os.path.splitext(file.name)[1].lower()
        is_readable = suffix in (*_CAPTION_SUFFIXES, ".json") and os.path.isfile(file.path)
        text = read_text(Path(file.path), MAX_FIELD_BYTES).strip() if is_readable else ""
        cells = named_cells(parse_json(text, file.path)) if suffix == ".json" and text else None
        if isinstance(cells, dict):
            fields = {name: value for name, value in cells.items() if not is_blank(value)} | fields
        # Text without letters is a detector's boxes.
        elif suffix != ".json" and text and (needs_caption or any(map(str.isalpha, text))):
            fields["caption"] = text
        else:
            unused.append(file)
    if "id" in fields:  # A picture's id is its path.
        fields["source_id"] = id_text(fields.pop("id"))
    return fields, unused
