"""List a folder's files on disk, so that each picture comes with its caption, mask and rows."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures, videos
from data_tools.packing.media_files import UNREADABLE, has_extension, is_hidden
from data_tools.util import progress
from data_tools.util.scratch import raw, scratch_database, text_of

MAX_DEPTH = 32
# Where a folder has one of each, they are no classes: the second describes the first, file by file.
_PICTURE_FOLDER = re.compile(r"(jpeg)?images?|imgs?|pictures|photos|frames|videos", re.IGNORECASE)
_LABEL_FOLDER = re.compile(
    r"masks?|annotations?|labels?|captions?|seg(mentation(s|class)?)?|gt|ground[ _]?truths?",
    re.IGNORECASE,
)
_MASK_ENDING = re.compile(r"[_.-](mask|seg|segmentation|gt)$", re.IGNORECASE)
_MASK_EXTENSIONS = ("png", "tif", "tiff", "bmp", "gif")
# Files with these endings are not looked into, though some hold pictures.
_NEVER_MEDIA = ("txt", "caption", "json", "xml", "bak", "orig", "part", "tmp", "crdownload", "thm")
_SIGNED_FORMATS = ("jpg", "png", "webp", "gif", "bmp", "tif", "avif")
_HEAD_BYTES = 1 << 20


class Kind(IntEnum):
    """What a file is for, as far as its name and its folder tell."""

    MEDIA = 0
    # A picture such as `cat_mask.png`, which is a mask if there is a `cat.jpg`.
    MASK_OR_MEDIA = 1
    MASK = 2
    UNREADABLE = 3
    OTHER = 4
    # Not files: a table's row, and the note that a row uses a file.
    ROW = 5
    USED = 6


class Item(NamedTuple):
    """A file. Its `name` is its path from the top, without a folder such as `images/` or `masks/`."""

    kind: Kind
    name: str
    path: str
    # For a row, its pickle.
    content: bytes = b""


def subfolders(folder: Path) -> dict[str, Path]:
    """Return a folder's sub-folders by name. If it has `images/` and `masks/`, those of `images/` count."""
    with os.scandir(folder) as children:
        names = sorted(child.name for child in children if child.is_dir() and not is_hidden(child.name))
    paired = _paired(names)
    found = {name: folder / name for name in names if name not in paired}
    for name in filter(_PICTURE_FOLDER.fullmatch, paired):
        found |= subfolders(folder / name)
    return found


def _paired(names: list[str]) -> list[str]:
    """Return the folders of pictures and of their labels among these, if there are both."""
    media = list(filter(_PICTURE_FOLDER.fullmatch, names))
    labels = list(filter(_LABEL_FOLDER.fullmatch, names))
    return media + labels if len(media) == 1 and labels else []


class Listing:
    """All the files below a folder, grouped by their names without extensions."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._database = scratch_database("CREATE TABLE items (stem, kind, name, path, content)")
        # What the names below a folder start with, for the top one and for those that names leave out.
        self._prefixes = {os.path.abspath(folder): ""}
        # Whether any file is JSON, which may give a picture fields.
        self.has_json = False
        rows = map(_stored, self._walk(self._folder, "", frozenset(), holds_labels=False))
        self._database.executemany("INSERT INTO items VALUES (?, ?, ?, ?, ?)", rows)

    def add(self, item: Item) -> None:
        """Add a table's row, or a note, to the group of the file that it names."""
        self._database.execute("INSERT INTO items VALUES (?, ?, ?, ?, ?)", _stored(item))

    def name_of(self, path: str) -> str | None:
        """Return the name that a file at this path has, or None if it lies outside the folder."""
        above = os.path.abspath(path)
        rest: list[str] = []
        while above not in self._prefixes:
            above, last = os.path.split(above)
            if not last:
                return None
            rest.insert(0, last)
        return self._prefixes[above] + "/".join(rest)

    def media(self) -> Iterator[Item]:
        """Yield every picture and video, in no particular order."""
        return self._items(f"SELECT * FROM items WHERE kind = {Kind.MEDIA}")

    def loose_files(self) -> Iterator[Item]:
        """Yield the other files that share their name with no picture or video."""
        return self._items(
            f"SELECT * FROM items WHERE kind = {Kind.OTHER} "
            f"AND stem NOT IN (SELECT stem FROM items WHERE kind = {Kind.MEDIA}) ORDER BY name"
        )

    def groups(self) -> Iterator[list[Item]]:
        """Yield each group, in the order of the names, and then close the listing."""
        rows = self._database.execute("SELECT * FROM items ORDER BY stem, kind, name, rowid")
        for _, group in groupby(rows, lambda row: row[0]):
            yield list(map(_loaded, group))
        self._database.close()

    def _items(self, query: str) -> Iterator[Item]:
        return map(_loaded, self._database.execute(query))

    def _walk(self, folder: str, prefix: str, above: frozenset[str], *, holds_labels: bool) -> Iterator[Item]:
        """Yield each file. Links are followed, but not in circles."""
        real = os.path.realpath(folder)
        if real in above:
            return
        if len(above) > MAX_DEPTH:
            raise UserError(f"{folder}: nested more than {MAX_DEPTH} folders deep")
        folders = []
        with os.scandir(folder) as children:
            for child in children:
                progress.show()
                if is_hidden(child.name):
                    continue
                if child.is_dir():
                    folders.append(child.name)
                else:
                    self.has_json |= child.name.lower().endswith(".json")
                    yield Item(_kind(child, holds_labels=holds_labels), prefix + child.name, child.path)
        paired = _paired(folders)
        for name in folders:
            path = os.path.join(folder, name)
            if name in paired:
                self._prefixes[os.path.abspath(path)] = prefix
            yield from self._walk(
                path,
                prefix if name in paired else f"{prefix}{name}/",
                above | {real},
                holds_labels=holds_labels or (name in paired and bool(_LABEL_FOLDER.fullmatch(name))),
            )


def _kind(file: os.DirEntry[str], *, holds_labels: bool) -> Kind:
    stem, extension = os.path.splitext(file.name)
    if has_extension(extension, UNREADABLE):
        return Kind.UNREADABLE
    if not has_extension(extension) and not _looks_like_media(file):
        return Kind.OTHER
    if holds_labels:
        return Kind.MASK
    is_named_mask = has_extension(extension, _MASK_EXTENSIONS) and _MASK_ENDING.search(stem)
    return Kind.MASK_OR_MEDIA if is_named_mask else Kind.MEDIA


def _looks_like_media(file: os.DirEntry[str]) -> bool:
    """Tell from its first bytes whether a file is a picture or a video. Downloads may lack extensions."""
    if has_extension(file.name, _NEVER_MEDIA) or file.name.endswith("~") or not file.is_file():
        return False
    with suppress(OSError, BadSample), open(file, "rb") as opened:
        head = opened.read(_HEAD_BYTES)
        if videos.container_of(head):
            return not has_extension(file.name, ("m4a", "ogg", "oga", "opus", "wma", "mka"))  # Only sound.
        return pictures.header(head).extension in _SIGNED_FORMATS
    return False


def _stored(item: Item) -> tuple[bytes, int, bytes, bytes, bytes]:
    """Return an item's row. `a.jpg`, `a.txt`, `a.jpg.txt` and `a_mask.png` all have the stem `a`."""
    stem = os.path.splitext(item.name)[0]
    if "." in stem and has_extension(stem):
        stem = os.path.splitext(stem)[0]
    return raw(_MASK_ENDING.sub("", stem)), int(item.kind), raw(item.name), raw(item.path), item.content


def _loaded(row: tuple[bytes, int, bytes, bytes, bytes]) -> Item:
    _, kind, name, path, content = row
    return Item(Kind(kind), text_of(name), text_of(path), content)
