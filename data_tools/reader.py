"""Random access to a packed dataset, by byte offset."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_tools import index
from data_tools.errors import BadSample
from data_tools.manifest import Manifest
from data_tools.record import FIELDS_MEMBER, FRAME_PREFIX
from data_tools.storage import ShardFiles

# Neighbouring members are at most a tar header and its padding apart.
_MERGE_GAP = 1024


class Dataset:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = Manifest.read(self.path)
        self.rows = index.open_table(self.path / index.ROWS, index.ROW)
        self.members = index.open_table(self.path / index.MEMBERS, index.MEMBER)
        self.files = ShardFiles(self.path, self.manifest.shards)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> "Sample":
        return Sample(self, row)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.path,)

    @property
    def groups(self) -> dict[str, range]:
        """The rows of each kind of sample."""
        ranges, start = {}, 0
        for group, count in self.manifest.groups.items():
            ranges[group] = range(start, start + count)
            start += count
        return ranges

    def record_rows(self) -> list[int]:
        """The first row of each stored record: one per video, however many captions it has."""
        return np.sort(np.unique(self.rows["first"], return_index=True)[1]).tolist()


class Sample:
    """One index row. Nothing is read from a shard until it is asked for."""

    def __init__(self, dataset: Dataset, row: int) -> None:
        self.dataset, self.row = dataset, row
        # `record` is equal for rows that share their members.
        self.record, count, self._annotation = dataset.rows.item(row)
        names = dataset.manifest.members
        self._members: dict[str, tuple[int, int, int]] = {
            names[name]: (shard, offset, size)
            for shard, name, offset, size in dataset.members[self.record : self.record + count].tolist()
        }

    @property
    def frames(self) -> list[str]:
        """The names of the frame members, in time order."""
        return [name for name in self._members if name.startswith(FRAME_PREFIX)]

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The record's fields, with those of this sample's annotation."""
        try:
            fields = json.loads(self.dataset.files.read(*self._members[FIELDS_MEMBER]).decode())
            annotations = fields.pop("annotations", None)
            if self._annotation != index.NO_ANNOTATION:
                fields.update(annotations[self._annotation])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BadSample(f"damaged {FIELDS_MEMBER} member: {error}") from None
        return fields

    def read(self, names: Sequence[str]) -> list[memoryview]:
        """The bytes of these members. Neighbours are fetched in one read."""
        places = [self._members[name] for name in names]
        payloads, first = [], 0
        for position, (shard, offset, size) in enumerate(places, 1):
            if position < len(places):
                next_shard, next_offset, _ = places[position]
                if next_shard == shard and 0 <= next_offset - offset - size <= _MERGE_GAP:
                    continue
            start = places[first][1]
            span = memoryview(self.dataset.files.read(shard, start, offset + size - start))
            payloads += [span[at - start : at - start + length] for _, at, length in places[first:position]]
            first = position
        return payloads

    def locate(self) -> dict[str, Any]:
        """Where this sample is stored, for reports."""
        shard, offset, _ = next(iter(self._members.values()))
        tar_name = self.dataset.files.read(shard, offset - 512, 100)
        key = tar_name.partition(b".")[0].rstrip(b"\0").decode(errors="replace")
        return {"shard": str(self.dataset.files.path(shard)), "key": key, "row": self.row}
