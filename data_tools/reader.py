"""Read any sample of a dataset directly, by its byte offset in a tar shard."""

import math
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile
from tarfile import BLOCKSIZE
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures
from data_tools.media.videos import Video
from data_tools.shards import index, mapping
from data_tools.shards.fetching import Fetched, fetch_ahead, worthwhile_spans
from data_tools.shards.index_reader import Index
from data_tools.shards.mismatch import MismatchDiagnosis
from data_tools.shards.pending import Current
from data_tools.shards.record import FIELDS_MEMBER, PHOTO
from data_tools.shards.shard_files import ShardFiles
from data_tools.shards.tar_names import name_in
from data_tools.storage.location import Location, locate
from data_tools.storage.remote import RemoteOptions, Url
from data_tools.storage.spans import Place, Span, spans_of

# The key under which a sample, used as a dict, has all of its frames.
PICTURES = "pictures"


class Dataset:
    """A dataset written by `ds-shard`, in a local folder or behind a URL.

    A dataset behaves like a list of `Sample` objects: it has a length, takes an integer index, and can be
    iterated. Opening it reads only the manifest and, unless it is large, the index. It needs no torch, and is
    a map-style dataset for torch's `DataLoader`, with any number of workers.

    Example:
        ```python
        from data_tools.reader import Dataset

        dataset = Dataset("data/flowers/train")
        classes = dataset.manifest.attributes["classes"]
        sample = dataset[0]
        print(len(dataset), classes[sample.fields["label"]])
        ```

    Args:
        path: The dataset's folder, or its URL, such as `s3://bucket/train` or `https://host/train`.
        remote: The timeouts, read-ahead and cache to use for remote shards.

    Attributes:
        path: Where the dataset is.
        manifest: The content of `manifest.json`. `manifest.attributes` is a dict of facts about the whole
            dataset, such as the names of its `classes`.

    Raises:
        UserError: If there is no finished dataset at `path`, or its manifest or index is damaged.
    """

    def __init__(self, path: str | os.PathLike[str] | Url, remote: RemoteOptions | None = None) -> None:
        self.remote = remote or RemoteOptions()
        self.path = locate(path, self.remote)
        current = Current.read(self.path)
        manifest = self.manifest = current.manifest
        # Whether a command that replaces this dataset has yet to move its files into place.
        self.is_pending = current.is_pending
        self.index = Index(current)
        self.roles = mapping.role_finder(manifest.mapping or mapping.PACKED)
        self.files = ShardFiles(current, self.remote)
        self._mismatches = MismatchDiagnosis(current, self.index.members, self.files)

    @property
    def rows(self) -> np.ndarray:
        """The index's table of samples, as a read-only structured array (see `index.ROW`).

        This reads, or downloads, the whole table. `index` looks rows up without that.
        """
        return self.index.rows.whole()

    @property
    def members(self) -> np.ndarray:
        """The index's table of tar members, as a read-only structured array (see `index.MEMBER`)."""
        return self.index.members.whole()

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self.index.rows)

    def __getitem__(self, row: int) -> "Sample":
        """Return the sample in this row, without reading its shard yet.

        Args:
            row: An integer. A negative one counts from the end. Slices are not supported.

        Raises:
            IndexError: If there is no such row.
        """
        return Sample(self, row)

    def __getitems__(self, rows: Sequence[int]) -> list["Sample"]:
        """Return the samples of one batch, and fetch remote ones together. `DataLoader` calls this."""
        return list(self._fetched_samples(rows, lambda sample: sample.spans(fields_only=sample.is_clip)))

    def map(self, transform: Callable[["Sample"], Any]) -> "MappedDataset":
        """Return a map-style dataset whose items are `transform(sample)`, to give to a `DataLoader`.

        Args:
            transform: Decodes and augments one sample. It runs when an item is read, so in the workers.
        """
        return MappedDataset(self, transform)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the path and the fingerprint, so that a worker opens the dataset itself."""
        return Dataset, (self.path, self.remote), self.manifest.fingerprint

    def __setstate__(self, fingerprint: str) -> None:
        """Check that a worker has opened the same content as the process that sent it."""
        if self.manifest.fingerprint != fingerprint:
            raise UserError(f"{self.path}: this dataset was replaced while in use")

    def locations(self) -> Iterator[Location]:
        """Yield the folder and every shard, which are the places that no output may overwrite."""
        yield self.path
        yield from map(self.files.path, range(len(self.manifest.shards)))

    def check_shards(self) -> None:
        """Raise UserError if a shard is missing or cut. It reads no samples, so call it before long work.

        Every local shard is checked. In a store, where each costs a request, at most 256 are.
        """
        self.files.check_all()

    @property
    def groups(self) -> dict[str, range]:
        """The range of rows of each kind of sample, such as `"stills"` and `"clips"`."""
        return self.index.groups

    @property
    def is_tagged(self) -> bool:
        """Whether the rows carry the hashes of an item and a sensor, as those of touch data do."""
        return self.index.rows.dtype == index.TAGGED_ROW

    def record_rows(self) -> list[int]:
        """Return the first row of each record: one per video, however many captions it has."""
        return np.sort(np.unique(self.rows["first"], return_index=True)[1]).tolist()

    def stored_order(self) -> Iterator[int]:
        """Iterate over all rows in the order of the shards, which keeps a record's rows together."""
        return map(int, np.argsort(self.rows["first"], kind="stable"))

    def spread(self, count: int) -> range:
        """Return at most `count` rows, evenly spaced over the dataset."""
        return range(0, len(self), math.ceil(len(self) / count))

    def samples(self, rows: Iterable[int], fields_only: bool = False) -> Iterator["Sample"]:
        """Yield the samples in these rows, in order, and fetch remote ones ahead of their use.

        Args:
            rows: Row numbers, in any order. They may repeat.
            fields_only: Fetch ahead only the members that `Sample.fields` needs.
        """
        return self._fetched_samples(rows, lambda sample: sample.spans(fields_only=fields_only))

    def _fetched_samples(
        self, rows: Iterable[int], spans: Callable[["Sample"], list[Span]]
    ) -> Iterator["Sample"]:
        """Yield the samples in these rows. Remote ones come with the spans that `spans` asks for."""
        if not self.files.is_remote:
            yield from (Sample(self, row) for row in rows)
            return
        ahead = fetch_ahead(
            rows,
            lambda row: (self.index, row),
            lambda row, looked_up: (self.files, spans(Sample(self, row, looked_up))),
            self.remote,
            has_remote_index=self.index.is_fetched,
        )
        with closing(ahead):
            yield from (Sample(self, row, fetched) for row, fetched in ahead)


@dataclass(frozen=True)
class MappedDataset:
    """A dataset whose samples pass through a function. `Dataset.map` makes one."""

    dataset: Dataset
    transform: Callable[["Sample"], Any]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        return self.transform(self.dataset[row])

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        return list(map(self.transform, self.dataset.__getitems__(rows)))


class Sample(Mapping[str, Any]):
    """One sample of a `Dataset`: an image, clip or video, with its fields and masks.

    Get one by indexing a dataset. A sample is stored as a few *members*, which are files inside a tar shard.
    Nothing is read until it is asked for, and every member is compared with its checksum.

    A sample is also a read-only dict of its fields, and of `"pictures"`, which is all of its frames as uint8
    [frames, height, width, 3]. So a `DataLoader` can batch samples of one size as they are.

    Whatever reads a member raises `BadSample` if that member is corrupt or does not decode, and a plain
    `UserError` if the storage itself fails.

    Example:
        ```python
        from data_tools.reader import Dataset

        sample = Dataset("data/clips/train")[0]
        caption = sample.fields["caption"]
        first, last = sample.pictures([0, sample.frame_count - 1])  # uint8 [height, width, 3]
        encoded_masks = sample.read(sample.masks)
        ```
    """

    __slots__ = (
        *("_all_pictures", "_fetched", "_fields", "_video"),
        *("annotation", "dataset", "places", "record", "roles", "row"),
    )
    # A dict's would read the shard.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, dataset: Dataset, row: int, fetched: Fetched | None = None) -> None:
        self.dataset = dataset
        self.row = row
        self._fetched = fetched or Fetched(dataset.index.entry(row))
        entry = self._fetched.entry
        # `record` is the position of the first member, so rows that share their members have the same one.
        self.record, _, self.annotation = entry.row[:3]
        self._fields: dict[str, Any] | None = None
        self._video: Video | None = None
        self._all_pictures: np.ndarray | None = None
        names = dataset.manifest.members
        # The shard, offset, size and checksum of each member, by its name.
        self.places: dict[str, Place] = {names[member[0]]: member[1:] for member in entry.members}
        self.roles = dataset.roles(tuple(self.places))

    def __getitem__(self, name: str) -> Any:
        if name != PICTURES or not self.roles.media:
            return self.fields[name]
        if self._all_pictures is None:
            self._all_pictures = np.stack(self.pictures(range(self.frame_count)))
        return self._all_pictures

    def __iter__(self) -> Iterator[str]:
        names = [name for name, value in self.fields.items() if value is not None]  # None cannot be batched.
        return iter(dict.fromkeys([*names, PICTURES] if self.roles.media else names))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True

    @property
    def is_clip(self) -> bool:
        """Whether the sample has a video or several frames."""
        return bool(self.roles.video) or len(self.roles.frames) > 1

    @property
    def frames(self) -> list[str]:
        """The names of the frames' members, in time order, to pass to `read`.

        A still image has one frame. A video that was stored whole has none: use `pictures` for it.
        """
        return list(self.roles.frames)

    @property
    def masks(self) -> list[str]:
        """The names of the masks' members, to pass to `read`. Empty without masks.

        There is one per frame, or if there are fewer, one for each frame in `fields["mask_frames"]`.
        """
        return list(self.roles.masks)

    @property
    def photo(self) -> str | None:
        """In touch data, the name of the member with a photo of what was touched. Otherwise None."""
        return next((name for name in self.places if name.startswith(PHOTO)), None)

    @property
    def tags(self) -> tuple[int, ...]:
        """The hashes of a touch sample's item and sensor. Empty for other data."""
        return self._fetched.entry.row[3:]

    @property
    def members(self) -> list[str]:
        """The names of all of this sample's members."""
        return [name for name in self.places if name != index.LONG_HEADER]

    @property
    def group(self) -> str:
        """The kind of sample, such as `"stills"` or `"clips"`."""
        row = self.row % len(self.dataset)
        return next(group for group, rows in self.dataset.groups.items() if row in rows)

    @property
    def shard(self) -> int:
        """The number of the shard that holds this sample."""
        return next(iter(self.places.values()))[0]

    @property
    def fields(self) -> dict[str, Any]:
        """The sample's labels and other values, such as `id`, `label` and `caption`.

        A record with several annotations, such as a video with many captions, gives a sample for each. The
        dict then has the record's fields together with those of this sample's annotation.
        """
        if self._fields is None:
            self._fields = self._mapped_fields() if self.dataset.manifest.mapping else self._packed_fields()
        return self._fields

    @property
    def video(self) -> Video | None:
        """The video, if the sample stores a whole one in place of frames. Otherwise None."""
        if self._video is None and self.roles.video:
            self._video = Video(self._member(self.roles.video))
        return self._video

    @property
    def frame_count(self) -> int:
        """The number of frames, whether they are stored singly or as a video. A still has 1."""
        return len(self.video or self.roles.frames)

    def sharing_members(self) -> list["Sample"]:
        """Return this sample and those after it with the same members, as a video's other captions."""
        lookup = self.dataset.index
        following = range(self.row + 1, len(self.dataset))
        rows = takewhile(lambda row: lookup.row(row)[0] == self.record, following)
        stretches = self._fetched.stretches
        return [self, *(Sample(self.dataset, row, Fetched(lookup.entry(row), stretches)) for row in rows)]

    def pictures(self, positions: Sequence[int], short_side: int | None = None) -> list[np.ndarray]:
        """Decode some frames, whether they are stored singly or as a video.

        Args:
            positions: Frame numbers from 0 to `frame_count - 1`, in any order. They may repeat.
            short_side: The length to which you will shrink the shorter side. A JPEG that is at least twice
                as large is then decoded at a reduced size, never below this, which is several times faster.

        Returns:
            An RGB array for each position, uint8 [height, width, 3], with any stored rotation applied.
        """
        if self.video:
            return self.video.frames(positions)
        payloads = self.read([self.roles.frames[position] for position in positions])
        return [pictures.decode(payload, short_side) for payload in payloads]

    def read(self, names: Iterable[str]) -> list[bytes]:
        """Read members without decoding them.

        Args:
            names: Member names, as `frames`, `masks` and `photo` give them.

        Returns:
            The bytes of each member, such as the content of a JPEG or PNG file.
        """
        names = list(names)
        if self.dataset.files.is_remote:
            self._fetch(self.places[name] for name in names)
        return [self._member(name) for name in names]

    @property
    def key(self) -> str:
        """The sample's WebDataset key, which is what the names of its files in the tar start with."""
        place = shard, offset, size, _ = self._header_place()
        if self.dataset.files.is_remote:
            self._fetch([place])
        name = name_in(self._bytes(shard, offset - BLOCKSIZE, BLOCKSIZE + size))
        if name is None:
            return f"(row {self.row})"
        return posixpath.normpath(name).removesuffix(f".{self.members[0]}")

    def locate(self) -> dict[str, Any]:
        """Return this sample's `shard`, `key` and `row`, for reports."""
        return {"shard": str(self.dataset.files.path(self.shard)), "key": self.key, "row": self.row}

    def describe(self, problem: object) -> str:
        """Return a message that names this sample's shard and key, and then `problem`."""
        return f"{self.dataset.files.path(self.shard)}, key {self.key}: {problem}"

    def spans(self, *, fields_only: bool = False) -> list[Span]:
        """Return the byte ranges to fetch for the whole sample, or only for its fields."""
        if not fields_only:
            return spans_of(self.places.values())
        return spans_of(self._field_places())

    def spans_for_frames(self, positions: Iterable[int]) -> list[Span]:
        """Return the byte ranges to fetch if only these frames, and their masks, will be read."""
        wanted = set(positions)
        has_every_mask = len(self.roles.masks) == len(self.roles.frames)
        series = (self.roles.frames, self.roles.masks if has_every_mask else ())
        unused = {name for names in series for at, name in enumerate(names) if at not in wanted}
        needed = [place for name, place in self.places.items() if name not in unused]
        return worthwhile_spans(spans_of([*needed, *self._id_places()]), self.spans())

    def _field_places(self) -> set[Place]:
        """Locate all that `fields` reads."""
        return {*(self.places[name] for _, name, _ in self.roles.sources), *self._id_places()}

    def _id_places(self) -> list[Place]:
        """Locate what the id needs besides the fields: in adopted tars, it comes from the first header."""
        return [self._header_place()] if self.dataset.manifest.mapping else []

    def _header_place(self) -> Place:
        """Locate the first tar header beyond its first block, which is empty unless the name is long."""
        name, (shard, offset, size, crc) = next(iter(self.places.items()))
        return (shard, offset, size, crc) if name == index.LONG_HEADER else (shard, offset, 0, 0)

    def _packed_fields(self) -> dict[str, Any]:
        """Read the fields of a sample that `ds-shard pack` wrote."""
        payload = self._member(FIELDS_MEMBER)
        try:
            fields = mapping.parse_fields(payload)
            if self.annotation != index.NO_ANNOTATION:
                fields.update(fields.pop("annotations")[self.annotation])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise BadSample(f"damaged {FIELDS_MEMBER} member: {error}") from None
        return fields

    def _mapped_fields(self) -> dict[str, Any]:
        """Read the fields of a sample in adopted tars, from the members that the mapping names."""
        if self.dataset.files.is_remote:
            self._fetch(self._field_places())
        fields = self.roles.fields(self._member)
        return fields if "id" in fields else {"id": self.key, **fields}

    def _member(self, name: str) -> bytes:
        """Read one member, and check it against its checksum."""
        place = shard, offset, size, crc = self.places[name]
        if self.dataset.files.is_remote:
            self._fetch([place])
        payload = self._bytes(shard, offset, size)
        if crc32(payload) != crc:
            self.dataset._mismatches.check(self.record + list(self.places).index(name))
            raise BadSample(f"the {name} member does not match its checksum")
        return payload

    def _fetch(self, places: Iterable[Place]) -> None:
        """Fetch those of these remote members that are not here yet. A still comes whole, at once."""
        missing = {place for place in places if not self._fetched.has(place)}
        if missing:
            spans = spans_of(missing) if self.is_clip else self.spans()
            self._fetched = self._fetched.with_spans(self.dataset.files, spans)

    def _bytes(self, shard: int, offset: int, size: int) -> bytes:
        """Read a range of a local shard, or of what has been fetched from a remote one."""
        files = self.dataset.files
        if not files.is_remote:
            return files.read(shard, offset, size)
        return self._fetched.read(shard, offset, size) or b""
