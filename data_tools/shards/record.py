"""What a source hands to the writer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from data_tools.storage.location import Location

Ticket = TypeVar("Ticket")
# A file extension, and the file's bytes.
Encoded = tuple[str, bytes]

FIELDS_MEMBER, PHOTO = "json", "photo"
MAX_MEMBER_BYTES = 1 << 30
BAD_ROW = "bad row"
# Kinds of sample besides stills and clips: a whole video that is also cut into clips, and a clip in which
# only one frame is labelled.
VIDEOS, KEYFRAMES = "videos", "keyframes"
# Values of a dataset's `benchmark` attribute, which says how it is scored.
YOUTUBE, DAVIS = "ref-youtube-vos", "ref-davis"
# What tar adds to a member on average: a header, and half a block of padding.
_TAR_OVERHEAD = 768


def group_of(frames: int, has_video: bool) -> str:
    return "clips" if has_video or frames > 1 else "stills" if frames else "other"


class Window(NamedTuple):
    """A sample with only some of its record's pictures, by their positions. Masks go with their frames."""

    annotation: int
    frames: Sequence[int]
    photo: int | None = None
    # In place of the one that its frames imply.
    group: str | None = None


@dataclass
class Record:
    """One WebDataset sample: a picture or clip, stored once, with everything said about it."""

    fields: dict[str, Any]
    frames: list[Encoded]
    annotations: list[dict[str, Any]] = field(default_factory=list)
    # The annotations that become training samples. With none, the record itself is one sample.
    samples: Sequence[int] = ()
    # In place of frames.
    video: Encoded | None = None
    # None, or one per frame.
    masks: list[Encoded] = field(default_factory=list)
    # Members that are kept as they are, by name.
    extras: dict[str, bytes] = field(default_factory=dict)
    # Samples in place of `samples`. Neighbours with the same pictures share them in the index.
    windows: Sequence[Window] = ()
    # For touch recordings: a camera's views, and the index's tags.
    photos: list[Encoded] = field(default_factory=list)
    tags: tuple[int, ...] = ()

    @property
    def group(self) -> str:
        return group_of(len(self.frames), self.video is not None)

    def media(self) -> Iterator[tuple[str, bytes]]:
        """The name and bytes of each member but the fields."""
        for kind, files in (("frame", self.frames), (PHOTO, self.photos), ("mask", self.masks)):
            for number, (extension, payload) in enumerate(files):
                yield f"{kind}{number:03d}.{extension}", payload
        if self.video:
            yield f"video.{self.video[0]}", self.video[1]
        yield from self.extras.items()


def stored_size(media: Iterable[int], *fields: object) -> int:
    """Roughly what a record with members of these sizes, and these fields, takes in a shard."""
    return sum(size + _TAR_OVERHEAD for size in (*media, len(repr(fields))))


class Entry(NamedTuple, Generic[Ticket]):
    """A record before it is loaded."""

    # Unique in the source. It decides the record's place in the shuffle.
    id: str
    # The file and row, for messages.
    place: str
    # A small description that a worker turns into the record. Equal tickets must give equal records.
    ticket: Ticket
    # Rough, in bytes. It decides where shards end, so it must not depend on where the source is.
    size: int
    # The fields that a split can group by.
    fields: Mapping[str, Any] = {}
    split: str = ""
    # The same for its other samples, where they differ from the first.
    other_fields: Sequence[Mapping[str, Any]] = ()
    # The paths of its pictures or video, if they are files of their own.
    files: Sequence[str] = ()


class Skip(NamedTuple):
    """Something that is left out. Only a BAD_ROW needs the user's leave."""

    cause: str
    detail: str


class Resources(NamedTuple):
    """What a source may use while it lists its entries."""

    workers: int
    # A folder to create if it is needed. What is in it stays until packing has finished.
    scratch: Path


@dataclass
class Source(Generic[Ticket]):
    entries: Callable[[Resources], Iterable[Entry[Ticket] | Skip]]
    # Must be picklable. Raises BadSample for a record that cannot be used.
    load: Callable[[Ticket], Record]
    # Facts about the whole dataset. They are read after the last entry.
    attributes: dict[str, Any] = field(default_factory=dict)
    # If the source has its own. Each becomes a dataset.
    splits: Sequence[str] = ()
    # Whether the entries' order means anything. If not, they are sorted by id when they are not shuffled.
    is_ordered: bool = True
    # The field that a split keeps together, unless the user names another.
    group_by: str | None = None
    # What identifies each picture or video of a record, for a split to keep those that share one together.
    # Must be picklable. Without it, the record is loaded and its pictures are hashed.
    identify: Callable[[Ticket], Iterable[bytes]] | None = None
    # Files and folders that no output may touch, besides those that the command line names as paths.
    inputs: Sequence[Location] = ()
