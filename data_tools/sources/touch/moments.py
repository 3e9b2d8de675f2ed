"""What every touch layout lists, a `Moment` for each frame, and the helpers that layouts share."""

import logging
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from data_tools.errors import BadSample, UserError
from data_tools.packing.media_files import image_names
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.sources.table.rows import read_rows

log = logging.getLogger(__name__)

CLIP_FRAMES = 4
# Published index files may have more columns than a layout reads.
_SPARE_COLUMNS = [""] * 8
# An image's path and −1, or a video's path and a position in it.
Frame = tuple[str, int]


class Moment(NamedTuple):
    """One frame of a touch recording, with its samples, photo, caption and other fields."""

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
        """List what `read` makes of each row of the index file, which has no header.

        Args:
            names: The columns' names. Each row also gets a `position`, which counts from 0.
            read: Takes a row's place and its cells, and returns its moments.
        """
        if self.path.is_dir():
            raise UserError(f"{self.path}: is a folder; this layout takes the dataset's index file")
        rows = (
            (number, row | {"position": str(position)} if isinstance(row, dict) else row)
            for position, (number, row) in enumerate(read_rows(self.path, [], [*names, *_SPARE_COLUMNS]))
        )
        return each_row(self.path, rows, read)

    def file(self, *parts: str) -> str:
        """Return the path of a file below the dataset's root."""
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
        """Yield the moment of a numbered image, after a `Skip` for a photo or caption that is missing.

        Args:
            place: The file and row that list it, for messages.
            name: The image's path below the root. Its file name holds its frame number.
            sensor: The sensor that recorded it.
            item: The object that was touched.
            photo: The photo's path below the root.
            text: The stem of its caption's file.
            stride: The step between the frames of the clip that ends here. With 0 it has no clip.
            first: The lowest frame number that the clip may use.
            **fields: Its other fields, such as `label`.
        """
        if not name:
            raise BadSample("names no touch frame")
        name = name.replace("\\", "/")
        path = self.file(name)
        folder = os.path.dirname(path)
        number = number_in(os.path.basename(name))
        start = number - (CLIP_FRAMES - 1) * stride
        numbers = range(start, number, stride) if stride and start >= first else ()
        earlier = filter(None, (self.numbered(folder).get(frame) for frame in numbers))
        frames = [*((os.path.join(folder, file), -1) for file in earlier), (path, -1)]
        photo = yield from _if_present("photo", photo and self.file(photo), place)
        text = yield from _if_present("caption", text and self._text(text), place)
        yield Moment(
            id=name,
            place=place,
            item=item,
            sensor=sensor,
            recording=folder,
            order=(number % (stride or 1), number),
            samples=still_and_clip(frames),
            photo=(photo, -1) if photo else None,
            text=text,
            fields=fields,
        )

    def _text(self, stem: str) -> str | None:
        """Return a caption's token file or text file, or else the path where it was expected."""
        files = [
            os.path.join(folder, stem + ending) for folder in self._text_folders for ending in (".pt", ".txt")
        ]
        return next(filter(os.path.isfile, files), files[0] if files else None)

    @cached_property
    def _text_folders(self) -> list[Path]:
        """The folders that may hold captions: in and at `--texts`, or else near the index file."""
        if self.given_texts:
            return [*_text_folders_in(self.given_texts), self.given_texts]
        found = _text_folders_in(Path(self.root), self.folder, self.folder.absolute().parent)
        if not found:
            log.warning(
                "%s: no folder of texts is nearby, so it has no captions; --texts names one", self.path
            )
        return found


class Layout(NamedTuple):
    """How to list one dataset's moments and splits, and how to recognise the dataset."""

    moments: Callable[[Index], Listed]
    # A regular expression for its index file's name, or a glob that matches inside its folder.
    named: str | None = None
    folder_with: str | None = None
    splits: Callable[[Index], Iterable[str]] = lambda index: ()

    def recognises(self, path: Path) -> bool:
        """Tell whether a file or folder looks like this dataset's."""
        if path.is_dir():
            return bool(self.folder_with and any(path.glob(self.folder_with)))
        return bool(self.named and re.fullmatch(self.named, path.name.lower()))


def for_each_row(
    *columns: str,
) -> Callable[[Callable[[Index, str, dict[str, str]], Listed]], Callable[[Index], Listed]]:
    """Decorate a function that lists one row, to list a whole index file with these columns."""
    return lambda read: lambda index: index.rows(columns, partial(read, index))


def still_and_clip(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Return the samples that end at the last of these frames: a still, and a clip if there are enough."""
    still = [frames[-1]]
    return [still, list(frames)[-CLIP_FRAMES:]] if len(frames) >= CLIP_FRAMES else [still]


def each_row(path: Path, rows: Iterable[tuple[int, Any]], read: Callable[[str, Any], Listed]) -> Listed:
    """List what `read` makes of each numbered row of a file. A `BadSample` skips that row alone."""
    for number, row in rows:
        place = f"{path}, row {number}"
        try:
            if isinstance(row, BadSample):
                raise row
            yield from list(read(place, row))
        except BadSample as error:
            yield Skip(BAD_ROW, f"{place}: {error}")


def number_in(name: str) -> int:
    """Return a frame's number, which is the first run of digits in its file name."""
    found = re.search(r"\d{1,18}", name)
    if not found:
        raise BadSample(f"{name[:60]!r} has no frame number")
    return int(found[0])


def whole_number(text: Any, what: str) -> int:
    """Read a cell such as `7` or `7.0` as an integer. `what` names the cell in the error."""
    found = re.fullmatch(r"(-?\d{1,18})(\.0*)?", str(text).strip())
    if not found:
        raise BadSample(f"its {what}, {str(text)[:60]!r}, is not a whole number")
    return int(found[1])


def _text_folders_in(*bases: Path) -> list[Path]:
    return [base / name for base in bases for name in ("text", "text_tacquad") if (base / name).is_dir()]


def _if_present(what: str, file: str | None, place: str) -> Generator[Skip, None, str | None]:
    """Return a file that the layout implies, or yield a `Skip` and return None if it is not there."""
    if file and not os.path.isfile(file):
        yield Skip(f"{what} that is not there", f"{place}: {file}")
        return None
    return file or None


def _numbered(folder: str) -> dict[int, str]:
    """Map the frame numbers in a folder to their file names."""
    return {number_in(name): name for name in image_names(folder) if re.search(r"\d", name)}
