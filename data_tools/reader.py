"""Read any sample of a dataset directly, by its byte offset in a tar shard."""

import io
import math
import os
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import accumulate, pairwise, takewhile
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures
from data_tools.media.videos import Video
from data_tools.shards import index, mapping
from data_tools.shards.index_table import open_table
from data_tools.shards.mismatch import MismatchDiagnosis
from data_tools.shards.pending import Current
from data_tools.shards.read_ahead import read_ahead
from data_tools.shards.record import FIELDS_MEMBER, PHOTO
from data_tools.shards.shard_files import ShardFiles
from data_tools.storage.location import Location, locate
from data_tools.storage.remote import RemoteOptions, Url
from data_tools.storage.spans import Place, Span, Stretch, spans_of


class Dataset:
    """A dataset written by `ds-shard`, in a local folder or behind a URL.

    A dataset behaves like a list of `Sample` objects: it has a length, takes an integer index, and can be
    iterated. Opening it reads only the manifest and the index. It needs no torch, and can be passed to the
    workers of a `DataLoader`.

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
        self._rows = open_table(current, index.ROWS, dtypes=(index.ROW, index.TAGGED_ROW))
        self._members = open_table(current, index.MEMBERS, dtypes=(index.MEMBER,))
        if not len(self._rows) == manifest.samples == sum(manifest.groups.values()):
            raise UserError(
                f"{self.path}: the index has {len(self._rows):,} rows, and the manifest another count"
            )
        self.roles = mapping.role_finder(manifest.mapping or mapping.PACKED)
        self.files = ShardFiles(current, self.remote)
        self._mismatches = MismatchDiagnosis(current, self._members, self.files)

    @property
    def rows(self) -> np.ndarray:
        """The index's table of samples, as a read-only structured array (see `index.ROW`)."""
        return self._rows.whole()

    @property
    def members(self) -> np.ndarray:
        """The index's table of tar members, as a read-only structured array (see `index.MEMBER`)."""
        return self._members.whole()

    def __len__(self) -> int:
        """Return the number of samples."""
        return len(self._rows)

    def __getitem__(self, row: int) -> "Sample":
        """Return the sample in this row, without reading its shard yet.

        Args:
            row: An integer. A negative one counts from the end. Slices are not supported.

        Raises:
            IndexError: If there is no such row.
        """
        return Sample(self, row)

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

    @cached_property
    def groups(self) -> dict[str, range]:
        """The range of rows of each kind of sample, such as `"stills"` and `"clips"`."""
        bounds = pairwise(accumulate(self.manifest.groups.values(), initial=0))
        return {group: range(*ends) for group, ends in zip(self.manifest.groups, bounds, strict=True)}

    @property
    def is_tagged(self) -> bool:
        """Whether the rows carry the hashes of an item and a sensor, as those of touch data do."""
        return self.rows.dtype == index.TAGGED_ROW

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
        samples = (Sample(self, row) for row in rows)
        if not self.files.is_remote:
            yield from samples
            return
        ahead = read_ahead(
            samples, lambda sample: (self.files, sample.spans(fields_only=fields_only)), self.remote
        )
        with closing(ahead):
            yield from (Sample(self, sample.row, stretches) for sample, stretches in ahead)


class Sample:
    """One sample of a `Dataset`: an image, clip or video, with its fields and masks.

    Get one by indexing a dataset. A sample is stored as a few *members*, which are files inside a tar shard.
    Nothing is read until it is asked for, and every member is compared with its checksum.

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

    __slots__ = ("_fetched", "_fields", "_video", "annotation", "dataset", "places", "record", "roles", "row")

    def __init__(self, dataset: Dataset, row: int, fetched: Sequence[Stretch] = ()) -> None:
        self.dataset = dataset
        self.row = row
        self._fetched = fetched
        position = range(len(dataset))[row]  # Checks the bounds, and resolves a negative row.
        # `record` is the position of the first member, so rows that share their members have the same one.
        self.record, count, self.annotation = dataset._rows.take(position, 1).item()[:3]
        self._fields: dict[str, Any] | None = None
        self._video: Video | None = None
        names = dataset.manifest.members
        # The shard, offset, size and checksum of each member, by its name.
        self.places: dict[str, Place] = {
            names[member[0]]: member[1:] for member in dataset._members.take(self.record, count).tolist()
        }
        self.roles = dataset.roles(tuple(self.places))

    @property
    def frames(self) -> list[str]:
        """The names of the frames' members, in time order, to pass to `read`.

        A still image has one frame. A video that was stored whole has none: use `pictures` for it.
        """
        return list(self.roles.frames)

    @property
    def masks(self) -> list[str]:
        """The names of the masks' members, one per frame, to pass to `read`. Empty without masks."""
        return list(self.roles.masks)

    @property
    def photo(self) -> str | None:
        """In touch data, the name of the member with a photo of what was touched. Otherwise None."""
        return next((name for name in self.places if name.startswith(PHOTO)), None)

    @property
    def tags(self) -> tuple[int, ...]:
        """The hashes of a touch sample's item and sensor. Empty for other data."""
        return self.dataset.rows.item(self.row)[3:]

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
        records = self.dataset.rows["first"]
        following = takewhile(lambda row: records[row] == self.record, range(self.row + 1, len(records)))
        return [self, *(Sample(self.dataset, row, self._fetched) for row in following)]

    def pictures(self, positions: Sequence[int]) -> list[np.ndarray]:
        """Decode some frames, whether they are stored singly or as a video.

        Args:
            positions: Frame numbers from 0 to `frame_count - 1`, in any order. They may repeat.

        Returns:
            An RGB array for each position, uint8 [height, width, 3], with any stored rotation applied.
        """
        if self.video:
            return self.video.frames(positions)
        return [pictures.decode(self._member(self.roles.frames[position])) for position in positions]

    def read(self, names: Iterable[str]) -> list[bytes]:
        """Read members without decoding them.

        Args:
            names: Member names, as `frames`, `masks` and `photo` give them.

        Returns:
            The bytes of each member, such as the content of a JPEG or PNG file.
        """
        return [self._member(name) for name in names]

    @property
    def key(self) -> str:
        """The sample's WebDataset key, which is what the names of its files in the tar start with."""
        shard, offset, size, _ = self._header_place()
        header = self._bytes(shard, offset - tarfile.BLOCKSIZE, tarfile.BLOCKSIZE + size)
        try:
            name = tarfile.TarFile(fileobj=io.BytesIO(header), encoding="utf-8").next().name  # type: ignore[union-attr]
        except (tarfile.TarError, ValueError, AttributeError):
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
        spans = spans_of({self.places[name] for _, name, _ in self.roles.sources})
        if self.dataset.manifest.mapping:  # In adopted tars, the id comes from the first tar header.
            spans += spans_of([self._header_place()])
        return spans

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
        fields = self.roles.fields(self._member)
        return fields if "id" in fields else {"id": self.key, **fields}

    def _member(self, name: str) -> bytes:
        """Read one member, and check it against its checksum."""
        shard, offset, size, crc = self.places[name]
        payload = self._bytes(shard, offset, size)
        if crc32(payload) != crc:
            self.dataset._mismatches.check(self.record + list(self.places).index(name))
            raise BadSample(f"the {name} member does not match its checksum")
        return payload

    def _bytes(self, shard: int, offset: int, size: int) -> bytes:
        """Read a range of a shard. The first read of a remote sample fetches all of the sample."""
        files = self.dataset.files
        if not files.is_remote:
            return files.read(shard, offset, size)
        if self._among_fetched(shard, offset, size) is None:
            self._fetched = [(span.shard, span.start, *files.fetch([span])) for span in self.spans()]  # type: ignore[misc]
        return self._among_fetched(shard, offset, size) or b""

    def _among_fetched(self, shard: int, offset: int, size: int) -> bytes | None:
        """Return a range of a shard if it has been fetched already, and otherwise None."""
        for fetched_shard, start, content in self._fetched:
            if fetched_shard == shard and start <= offset <= start + len(content) - size:
                return content[offset - start : offset - start + size]
        return None
