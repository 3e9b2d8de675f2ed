"""What every touch layout lists: single frames, each with what belongs to it."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures
from data_tools.packing.media_files import has_extension, is_hidden
from data_tools.shards.mapping import natural_order
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.sources.table.rows import read_rows

log = logging.getLogger(__name__)

CLIP_FRAMES = 4
_SPARE_COLUMNS = [""] * 8
# A picture's path and −1, or a video's path and a position in it.
Frame = tuple[str, int]


class Moment(NamedTuple):
    id: str
    # The file and row, for messages.
    place: str
    item: str
    sensor: str
    # Moments of one recording are stored together, sorted by `order`, so that their clips share frames.
    recording: str
    order: tuple[int, ...]
    # The frames of each sample that it gives: a still, and a clip that ends at it.
    samples: list[list[Frame]]
    photo: Frame | None = None
    # A published token file, or a text file.
    text: str | None = None
    fields: Mapping[str, Any] = {}
    split: str = ""


Listed = Iterable[Moment | Skip]


@dataclass
class Index:
    """One source that the user named, with the options that say how to read it."""

    path: Path
    given_root: Path | None
    given_texts: Path | None
    renames: dict[str, str]
    columns: list[str]

    def __post_init__(self) -> None:
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self.root = str(self.given_root or self.folder)
        # Each folder is listed once, and not once per row.
        self.numbered = lru_cache(4096)(_numbered)

    def rows(self, names: Sequence[str], read: Callable[[str, dict[str, str]], Listed]) -> Listed:
        """What `read` makes of each row of a file without a header. Its `position` counts from 0."""
        if self.path.is_dir():
            raise UserError(f"{self.path}: is a folder; this layout takes the dataset's index file")
        rows = (
            (number, row | {"position": str(at)} if isinstance(row, dict) else row)
            for at, (number, row) in enumerate(read_rows(self.path, [], [*names, *_SPARE_COLUMNS]))
        )
        return each_row(self.path, rows, read)

    def file(self, *parts: str) -> str:
        return os.path.join(self.root, *(part.replace("\\", "/") for part in parts))

    def moment(
        self,
        place: str,
        name: str,
        sensor: str,
        item: str,
        *,
        photo: str | None = None,
        text: str | None = None,
        stride: int = 1,
        first: int = 0,
        **fields: Any,
    ) -> Iterator[Moment | Skip]:
        """A numbered picture. Its clip takes every `stride`th one, from number `first` on; 0 is no clip.

        A photo or a text that the layout only implies may be missing.
        """
        name, path = name.replace("\\", "/"), self.file(name)
        if not name:
            raise BadSample("names no touch frame")
        folder, number = os.path.dirname(path), number_in(os.path.basename(name))
        samples = [[(path, -1)]]
        if stride and (start := number - (CLIP_FRAMES - 1) * stride) >= first:
            before = [self.numbered(folder).get(at) for at in range(start, number, stride)]
            if all(before):
                samples.append([*((os.path.join(folder, str(one)), -1) for one in before), (path, -1)])
        photo, text = photo and self.file(photo), text and self._text(text)
        for kind, file in (("photo", photo), ("caption", text)):
            if file and not os.path.isfile(file):
                yield Skip(f"{kind} that is not there", f"{place}: {file}")
        photo, text = (file if file and os.path.isfile(file) else None for file in (photo, text))
        order = (number % (stride or 1), number)
        yield Moment(
            name, place, item, sensor, folder, order, samples, (photo, -1) if photo else None, text, fields
        )

    def _text(self, stem: str) -> str | None:
        files = [
            os.path.join(folder, stem + ending) for folder in self._text_folders for ending in (".pt", ".txt")
        ]
        return next(filter(os.path.isfile, files), files[0] if files else None)

    @cached_property
    def _text_folders(self) -> list[Path]:
        bases = (
            [self.given_texts]
            if self.given_texts
            else [Path(self.root), self.folder, self.folder.absolute().parent]
        )
        found = [base / name for base in bases for name in ("text", "text_tacquad") if (base / name).is_dir()]
        found += [self.given_texts] if self.given_texts else []
        if not found:
            log.warning(
                "%s: no folder of texts is nearby, so it has no captions; --texts names one", self.path
            )
        return found


class Layout(NamedTuple):
    moments: Callable[[Index], Listed]
    # How it is recognised: by its index file's name, or by a pattern inside its folder.
    named: str | None = None
    folder_with: str | None = None
    splits: Callable[[Index], Iterable[str]] = lambda index: ()

    def recognises(self, path: Path) -> bool:
        if path.is_dir():
            return bool(self.folder_with and any(path.glob(self.folder_with)))
        return bool(self.named and re.fullmatch(self.named, path.name.lower()))


def each_row(path: Path, rows: Iterable[tuple[int, Any]], read: Callable[[str, Any], Listed]) -> Listed:
    for number, row in rows:
        place = f"{path}, row {number}"
        try:
            if isinstance(row, BadSample):
                raise row
            yield from list(read(place, row))
        except BadSample as error:
            yield Skip(BAD_ROW, f"{place}: {error}")


def number_in(name: str) -> int:
    """A frame's number is the first in its name, so that 1 never passes for 10."""
    if not (found := re.search(r"\d{1,18}", name)):
        raise BadSample(f"{name[:60]!r} has no frame number")
    return int(found[0])


def whole_number(text: Any, what: str) -> int:
    if not (found := re.fullmatch(r"(-?\d{1,18})(\.0*)?", str(text).strip())):
        raise BadSample(f"its {what}, {str(text)[:60]!r}, is not a whole number")
    return int(found[1])


def pictures_in(folder: str | Path) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    chosen = (name for name in names if has_extension(name, pictures.EXTENSIONS) and not is_hidden(name))
    return sorted(chosen, key=natural_order)


def _numbered(folder: str) -> dict[int, str]:
    return {number_in(name): name for name in pictures_in(folder) if re.search(r"\d", name)}
