"""Random access to a dataset, by byte offset."""

import io
import os
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures
from data_tools.media.videos import Video
from data_tools.shards import index, mapping
from data_tools.shards.index_table import open_table
from data_tools.shards.mismatch import MismatchJudge
from data_tools.shards.pending import Current
from data_tools.shards.read_ahead import read_ahead
from data_tools.shards.record import FIELDS_MEMBER, PHOTO
from data_tools.shards.shard_files import ShardFiles
from data_tools.storage.location import Location, locate
from data_tools.storage.remote import RemoteOptions, Url
from data_tools.storage.spans import Place, Span, Stretch, spans_of


class Dataset:
    def __init__(self, path: str | os.PathLike[str] | Url, remote: RemoteOptions | None = None) -> None:
        self.remote = remote or RemoteOptions()
        self.path = locate(path, self.remote)
        current = Current.read(self.path)
        self.manifest = manifest = current.manifest
        # Whether a command that replaces this dataset has yet to move its files into place.
        self.is_pending = current.is_pending
        self._rows = open_table(
            current.folder_of(index.ROWS), manifest.index, index.ROWS, index.ROW, index.TAGGED_ROW
        )
        self._members = open_table(
            current.folder_of(index.MEMBERS), manifest.index, index.MEMBERS, index.MEMBER
        )
        if not len(self._rows) == manifest.samples == sum(manifest.groups.values()):
            raise UserError(
                f"{self.path}: the index has {len(self._rows):,} rows, and the manifest another count"
            )
        self.roles = mapping.role_finder(manifest.mapping or mapping.PACKED)
        self.files = ShardFiles(current, self.remote)
        self._mismatches = MismatchJudge(current, self._members, self.files)

    @property
    def rows(self) -> np.ndarray:
        return self._rows.whole()

    @property
    def members(self) -> np.ndarray:
        return self._members.whole()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> "Sample":
        return Sample(self, row)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.path, self.remote), self.manifest.fingerprint

    def __setstate__(self, fingerprint: str) -> None:
        if self.manifest.fingerprint != fingerprint:
            raise UserError(f"{self.path}: this dataset was replaced while in use")

    def locations(self) -> Iterator[Location]:
        """Its folder and its shards, which may be elsewhere: all that an output must stay clear of."""
        yield self.path
        yield from map(self.files.path, range(len(self.manifest.shards)))

    def check_shards(self) -> None:
        """Raise UserError if a shard is missing or cut. It reads no samples, so call it before long work.

        Every local shard is checked. In a store, where each costs a request, at most 256 are.
        """
        self.files.check_all()

    @cached_property
    def groups(self) -> dict[str, range]:
        """The rows of each kind of sample."""
        ranges, start = {}, 0
        for group, count in self.manifest.groups.items():
            ranges[group] = range(start, start + count)
            start += count
        return ranges

    @property
    def is_tagged(self) -> bool:
        return self.rows.dtype == index.TAGGED_ROW

    def record_rows(self) -> list[int]:
        """The first row of each stored record: one per video, however many captions it has."""
        return np.sort(np.unique(self.rows["first"], return_index=True)[1]).tolist()

    def stored_order(self) -> Iterator[int]:
        """Every row, in the order of the shards. Rows of one record come together."""
        return map(int, np.argsort(self.rows["first"], kind="stable"))

    def spread(self, count: int) -> range:
        """At most `count` rows, evenly spaced."""
        return range(0, len(self), -(-len(self) // count))

    def samples(self, rows: Iterable[int], fields_only: bool = False) -> Iterator["Sample"]:
        """These samples in turn. Remote ones are fetched ahead: whole, or only as far as their fields."""
        samples = (Sample(self, row) for row in rows)
        if not self.files.is_remote:
            yield from samples
            return
        ahead = read_ahead(samples, lambda sample: (self.files, sample.spans(fields_only)), self.remote)
        with closing(ahead):
            yield from (Sample(self, sample.row, stretches) for sample, stretches in ahead)


class Sample:
    """One index row. Nothing is read from a shard until it is asked for, and all of it is checked."""

    __slots__ = ("_fetched", "_fields", "_video", "annotation", "dataset", "places", "record", "roles", "row")

    def __init__(self, dataset: Dataset, row: int, fetched: Sequence[Stretch] = ()) -> None:
        self.dataset, self.row, self._fetched = dataset, row, fetched
        # `record` is equal for rows that share their members.
        self.record, count, self.annotation = dataset._rows.take(range(len(dataset))[row], 1).item()[:3]
        self._fields: dict[str, Any] | None = None
        self._video: Video | None = None
        names = dataset.manifest.members
        self.places: dict[str, Place] = {
            names[member[0]]: member[1:] for member in dataset._members.take(self.record, count).tolist()
        }
        self.roles = dataset.roles(tuple(self.places))

    @property
    def frames(self) -> list[str]:
        """The names of the frame members, in time order. A video that was kept whole has none."""
        return list(self.roles.frames)

    @property
    def masks(self) -> list[str]:
        return list(self.roles.masks)

    @property
    def photo(self) -> str | None:
        """The member with a camera's view of what the frames touch."""
        return next((name for name in self.places if name.startswith(PHOTO)), None)

    @property
    def tags(self) -> tuple[int, ...]:
        return self.dataset.rows.item(self.row)[3:]

    @property
    def members(self) -> list[str]:
        return [name for name in self.places if name != index.LONG_HEADER]

    @property
    def group(self) -> str:
        return next(
            group for group, rows in self.dataset.groups.items() if self.row % len(self.dataset) in rows
        )

    @property
    def shard(self) -> int:
        return next(iter(self.places.values()))[0]

    @property
    def fields(self) -> dict[str, Any]:
        """The record's fields, with those of this sample's annotation."""
        if self._fields is None:
            self._fields = self._mapped_fields() if self.dataset.manifest.mapping else self._packed_fields()
        return self._fields

    @property
    def video(self) -> Video | None:
        if self._video is None and self.roles.video:
            self._video = Video(self._member(self.roles.video))
        return self._video

    @property
    def frame_count(self) -> int:
        return len(self.video or self.roles.frames)

    def sharing_members(self) -> list["Sample"]:
        """This sample and those after it that have the same members, such as a video's other sentences."""
        firsts, stop = self.dataset.rows["first"], self.row + 1
        while stop < len(firsts) and firsts[stop] == self.record:
            stop += 1
        return [self, *(Sample(self.dataset, row, self._fetched) for row in range(self.row + 1, stop))]

    def pictures(self, positions: Sequence[int]) -> list[np.ndarray]:
        """These frames, stored or in a video, as upright uint8 [height, width, 3]."""
        if self.video:
            return self.video.frames(positions)
        return [pictures.decode(self._member(self.roles.frames[position])) for position in positions]

    def read(self, names: Iterable[str]) -> list[bytes]:
        """The bytes of these members."""
        return [self._member(name) for name in names]

    @property
    def key(self) -> str:
        """The sample's name in its tar."""
        first, (shard, offset, size, _) = next(iter(self.places.items()))
        length = tarfile.BLOCKSIZE + (size if first == index.LONG_HEADER else 0)
        header = self._bytes(shard, offset - tarfile.BLOCKSIZE, length)
        try:
            name = tarfile.TarFile(fileobj=io.BytesIO(header), encoding="utf-8").next().name  # type: ignore[union-attr]
        except (tarfile.TarError, ValueError, AttributeError):
            return f"(row {self.row})"
        return posixpath.normpath(name).removesuffix(f".{self.members[0]}")

    def locate(self) -> dict[str, Any]:
        """Where this sample is stored, for reports."""
        return {"shard": str(self.dataset.files.path(self.shard)), "key": self.key, "row": self.row}

    def describe(self, problem: object) -> str:
        return f"{self.dataset.files.path(self.shard)}, key {self.key}: {problem}"

    def spans(self, fields_only: bool = False) -> list[Span]:
        if not fields_only:
            return spans_of(self.places.values())
        spans = spans_of({self.places[name] for _, name, _ in self.roles.sources})
        first, (shard, offset, *_) = next(iter(self.places.items()))
        if self.dataset.manifest.mapping:  # The id is in the first header.
            spans += spans_of([self.places[first] if first == index.LONG_HEADER else (shard, offset, 0, 0)])
        return spans

    def _packed_fields(self) -> dict[str, Any]:
        payload = self._member(FIELDS_MEMBER)
        try:
            fields = mapping.parse_fields(payload)
            if self.annotation != index.NO_ANNOTATION:
                fields.update(fields.pop("annotations")[self.annotation])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise BadSample(f"damaged {FIELDS_MEMBER} member: {error}") from None
        return fields

    def _mapped_fields(self) -> dict[str, Any]:
        fields = self.roles.fields(self._member)
        return fields if "id" in fields else {"id": self.key, **fields}

    def _member(self, name: str) -> bytes:
        shard, offset, size, crc = self.places[name]
        if crc32(payload := self._bytes(shard, offset, size)) != crc:
            self.dataset._mismatches.check(self.record + list(self.places).index(name))
            raise BadSample(f"the {name} member does not match its checksum")
        return payload

    def _bytes(self, shard: int, offset: int, size: int) -> bytes:
        files = self.dataset.files
        if not files.is_remote:
            return files.read(shard, offset, size)
        if (found := self._among_fetched(shard, offset, size)) is None:
            self._fetched = [(span.shard, span.start, *files.fetch([span])) for span in self.spans()]  # type: ignore[misc]
            found = self._among_fetched(shard, offset, size)
        return found or b""

    def _among_fetched(self, shard: int, offset: int, size: int) -> bytes | None:
        for held, start, content in self._fetched:
            if held == shard and start <= offset <= start + len(content) - size:
                return content[offset - start : offset - start + size]
        return None
