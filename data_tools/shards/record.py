"""Define what a source hands to the writer: its entries, and the record that each entry loads."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from data_tools.storage.location import Location

# Whatever a source needs to load one record, such as a file's path and its label.
Ticket = TypeVar("Ticket")
# A file extension, and the file's bytes.
Encoded = tuple[str, bytes]

FIELDS_MEMBER = "json"
PHOTO = "photo"
MAX_MEMBER_BYTES = 1 << 30
BAD_ROW = "bad row"
# The group of whole videos that are also cut into clips.
VIDEOS = "videos"
# The group of clips in which only one frame is labelled.
KEYFRAMES = "keyframes"
# Values of a dataset's `benchmark` attribute, which says how it is scored.
YOUTUBE = "ref-youtube-vos"
DAVIS = "ref-davis"
# What tar adds to a member on average: a header, and half a block of padding.
_TAR_OVERHEAD = 768


def group_of(frames: int, has_video: bool) -> str:
    """Return the group of a sample with this many frames: `"clips"`, `"stills"` or `"other"`."""
    if has_video or frames > 1:
        return "clips"
    return "stills" if frames else "other"


class Window(NamedTuple):
    """A sample with only some of its record's pictures, by their positions. Masks go with their frames."""

    annotation: int
    frames: Sequence[int]
    photo: int | None = None
    # The sample's group, if it is not the one that its number of frames implies.
    group: str | None = None


@dataclass
class Record:
    """One WebDataset sample: a picture or clip, stored once, with everything said about it."""

    fields: dict[str, Any]
    frames: list[Encoded]
    annotations: list[dict[str, Any]] = field(default_factory=list)
    # The annotations that become training samples. With none, the record itself is one sample.
    samples: Sequence[int] = ()
    # A whole video, which a record has in place of frames.
    video: Encoded | None = None
    # One per frame, or one for each frame that the field `mask_frames` lists, or none.
    masks: list[Encoded] = field(default_factory=list)
    # Members that are kept as they are, by name.
    extras: dict[str, bytes] = field(default_factory=dict)
    # If given, these are the samples instead. Neighbours with the same pictures share them in the index.
    windows: Sequence[Window] = ()
    # For touch recordings: a camera's views, and the index's tags.
    photos: list[Encoded] = field(default_factory=list)
    tags: tuple[int, ...] = ()

    @property
    def group(self) -> str:
        """The kind of sample that the record makes, such as `"stills"` or `"clips"`."""
        return group_of(len(self.frames), self.video is not None)

    def media(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and bytes of each member, except for the one with the fields."""
        for prefix, files in (("frame", self.frames), (PHOTO, self.photos), ("mask", self.masks)):
            for number, (extension, payload) in enumerate(files):
                yield f"{prefix}{number:03d}.{extension}", payload
        if self.video:
            yield f"video.{self.video[0]}", self.video[1]
        yield from self.extras.items()


def stored_size(media: Iterable[int], *fields: object) -> int:
    """Estimate the bytes that a record takes in a shard, from its members' sizes and its fields."""
    return sum(size + _TAR_OVERHEAD for size in (*media, len(repr(fields))))


class Entry(NamedTuple, Generic[Ticket]):
    """A record that has been listed but not yet loaded, with what shuffling and splitting need to know."""

    # Unique in the source. It decides the record's place in the shuffle.
    id: str
    # The file and row, for messages.
    place: str
    # A small description that a worker turns into the record. Equal tickets must give equal records.
    ticket: Ticket
    # An estimate in bytes. It decides where shards end, so it must not depend on where the source is.
    size: int
    # The fields that a split can group by.
    fields: Mapping[str, Any] = {}
    split: str = ""
    # The `fields` of the record's other samples, where they differ from those of the first.
    other_fields: Sequence[Mapping[str, Any]] = ()
    # The paths of its pictures or video, if they are files of their own.
    files: Sequence[str] = ()


class Skip(NamedTuple):
    """A part of a source that is left out. Only the cause BAD_ROW counts against `--skip-bad`."""

    cause: str
    detail: str


class Resources(NamedTuple):
    """What a source may use while it lists its entries."""

    workers: int
    # A folder to create if it is needed. What is in it stays until packing has finished.
    scratch: Path


@dataclass
class Source(Generic[Ticket]):
    """Data to be packed: a way to list its entries cheaply, and a way to load each in a worker."""

    entries: Callable[[Resources], Iterable[Entry[Ticket] | Skip]]
    # Loads one record, or raises BadSample if it cannot be used. This must be picklable.
    load: Callable[[Ticket], Record]
    # Facts about the whole dataset. They are read after the last entry.
    attributes: dict[str, Any] = field(default_factory=dict)
    # The names of the source's own splits, if it has any. Each becomes a dataset.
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
