"""Sort the cells of a table's row into its media, its masks, its other files and its fields."""

import base64
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures, videos
from data_tools.packing.conditions import is_blank
from data_tools.packing.ids_and_classes import id_text
from data_tools.packing.media_files import File
from data_tools.packing.spool import Spool
from data_tools.sources import embedded
from data_tools.sources.table.finding import Table
from data_tools.sources.table.headless import names_file
from data_tools.storage.location import Location
from data_tools.storage.remote import Url


def _with_endings(*kinds: str) -> tuple[str, ...]:
    words = ("path", "name", "file")
    return tuple(f"{kind}{gap}{word}" for kind in kinds for word in words for gap in ("_", "", " "))


# In order of preference.
MEDIA_COLUMNS = (
    *("media", "image", "video", "path", "frames", "file", "img"),
    *_with_endings("file", "image", "video", "img"),
    *("file_names", "images", "photo", "picture", "clip", "gif", "jpg", "jpeg", "png", "webp", "mp4"),
)
MASK_COLUMNS = ("masks", "mask", "mask_path")
_VIDEO_COLUMNS = ("video", *_with_endings("video"), "frames", "clip", "gif", "mp4")
_PICTURE_COLUMNS = ("image", "img", *_with_endings("image", "img"), "photo", "picture", "jpg", "jpeg")
# These are masks only where they hold pictures.
_LABEL_COLUMNS = (
    *_with_endings("mask", "label", "segmentation", "annotation"),
    *("label", "annotation", "segmentation", "segmentation_mask", "seg"),
)
# In Hugging Face's metadata, `mask_file_name` is the path of the column `mask`.
_FILE_NAME = re.compile(r"(.+)_file_names?")

# A file of a row. One in a store is downloaded before it is packed.
Named = File | Url


@dataclass
class Listed:
    """One row, with its files apart from its fields."""

    fields: dict[str, Any]
    media: list[Named]
    masks: list[Named] = field(default_factory=list)
    # Other files to store, by their members' names.
    extras: dict[str, Named] = field(default_factory=dict)
    # The columns that name those files, which `--group-by` may name too.
    file_columns: dict[str, list[Named]] = field(default_factory=dict)
    # None if the column's name does not say whether it holds videos or pictures.
    is_video: bool | None = None
    # Whether the id is the path that the table gave, for want of a column of ids.
    is_named_by_path: bool = False
    # Whether the id is only a label: embedded pictures often have the same name, or none.
    may_repeat: bool = False


def split_row(cells: dict[str, Any], table: Table, spool: Spool, position: int) -> Listed:
    """Take the files out of a row, and give it an id.

    Args:
        cells: The row, by its columns' names.
        table: The file that it is from.
        spool: Where embedded files are put.
        position: The row's number in its split, from 1, which is the id of a picture that has no name.
    """
    fields = {name: value for name, value in cells.items() if not is_blank(value)}
    held = [name for name, value in fields.items() if _holds_file(value)]
    for name in list(filter(_FILE_NAME.fullmatch, fields)):
        held.append(_FILE_NAME.sub(r"\1", name))
        fields[held[-1]] = fields.pop(name)
    is_unpacked = isinstance(fields.get("media"), list) and isinstance(fields.get("extras"), list)
    unpacked = fields.pop("extras") if is_unpacked else []
    mask_column = _mask_column(fields, held)
    media_column = _media_column(fields, [name for name in held if name != mask_column], table.root)
    if not media_column or fields[media_column] == []:
        raise BadSample(f"names no file; its columns are {list(cells)}")
    first_name = embedded.name_of(_as_list(fields[media_column])[0])
    is_embedded = _holds_file(fields[media_column])
    files = {
        name: [_file(value, name, table.root, spool) for value in _as_list(fields.pop(name))]
        for name in dict.fromkeys(filter(None, [media_column, mask_column, *held]))
    }
    listed = Listed(_without_bytes(fields), files[media_column], files.get(mask_column or "", []))
    listed.file_columns = files
    listed.may_repeat = is_embedded and "id" not in fields
    listed.is_named_by_path = not is_embedded and "id" not in fields
    listed.fields["id"] = id_text(fields.get("id", table.prefix + first_name if first_name else position))
    if media_column in _VIDEO_COLUMNS + _PICTURE_COLUMNS:
        listed.is_video = media_column in _VIDEO_COLUMNS
    for name in sorted(files.keys() - {media_column, mask_column}):
        members = [_member_name(name, at, file) for at, file in enumerate(files[name])]
        listed.extras.update(zip(members, files[name], strict=True))
        listed.fields[name] = members[0] if len(members) == 1 else members
    for path in unpacked:
        listed.extras[_unpacked_member(str(path), listed.extras)] = _file(path, "extras", table.root, spool)
    return listed


def _as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _holds_file(cell: Any) -> bool:
    return embedded.is_embedded(cell[0] if isinstance(cell, list) and cell else cell)


def _mask_column(fields: dict[str, Any], held: list[str]) -> str | None:
    for name in MASK_COLUMNS:
        if name in fields:
            return name
    for name in filter(fields.get, _LABEL_COLUMNS):
        if name in held or names_file(_as_list(fields[name])[0]):
            return name
    return None


def _media_column(fields: dict[str, Any], held: list[str], root: Location) -> str | None:
    """Choose the column of a row's pictures or video. `held` are the columns that surely are files."""
    if "media" in fields:
        return "media"
    known = [name for name in MEDIA_COLUMNS if name in fields]
    columns = [name for name in known if name in held] or known or held
    if len(columns) > 1:
        present = [name for name in columns if name in held or _exists(fields[name], root)]
        picture = next((name for name in present if name in _PICTURE_COLUMNS), None)
        video = next((name for name in present if name in _VIDEO_COLUMNS), None)
        if picture and video:
            raise UserError(f"has both {picture!r} and {video!r}; choose one, as in --field media={video}")
    return columns[0] if columns else None


def _exists(cell: Any, root: Location) -> bool:
    """Tell whether a cell names a local file, or looks as if it named a remote one."""
    name = next(iter(_as_list(cell)), "")
    return names_file(name) and (isinstance(root, Url) or os.path.isfile(os.path.join(root, name)))


def _file(value: Any, column: str, root: Location, spool: Spool) -> Named:
    """Return the file that a cell embeds or names. Only URLs below `root` are ever fetched."""
    name = embedded.name_of(value)
    payload = embedded.bytes_of(value)
    if payload is not None:
        return spool.add(name or f"its {column}", payload)
    if not name:
        raise BadSample(f"expected a path or a list of paths, not {str(value)[:60]}")
    if isinstance(root, Path):
        return os.path.join(root, name)
    return embedded.below(root, name)


def _member_name(column: str, position: int, file: Named) -> str:
    """Name the member that stores a further file, such as `extra.depth.png`."""
    extension = os.path.splitext(file.name if isinstance(file, Url) else str(file))[1][1:].lower()
    if not isinstance(file, str | Url):
        payload = file.read()
        with suppress(BadSample):
            extension = videos.container_of(payload) or pictures.header(payload).extension
    parts = ("extra", column, str(position or ""), extension or "bin")
    return ".".join(re.sub(r"\W", "_", part[:40]) for part in parts if part)


def _unpacked_member(path: str, taken: Collection[str]) -> str:
    """Name the member for a file in the `extras` that `unpack` lists. Its path ends with its old name."""
    ending = path.rpartition("extra.")[2] if "extra." in path else path.rpartition(".")[2]
    name = "extra." + re.sub(r"[^\w.]", "_", ending[-80:])
    return f"extra.{len(taken)}.{name}" if name in taken else name


def _without_bytes(value: Any) -> Any:
    """Turn the bytes that are nested in a cell into base64, since fields are stored as JSON."""
    if isinstance(value, dict):
        return {key: item if type(item) is str else _without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_bytes, value))
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value
