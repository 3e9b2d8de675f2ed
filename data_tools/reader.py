"""Random access to a packed dataset, by byte offset."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core

from data_tools import index
from data_tools.errors import BadSample
from data_tools.manifest import Manifest
from data_tools.record import FIELDS_MEMBER, FRAME_PREFIX
from data_tools.storage import ShardFiles


class Dataset:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = Manifest.read(self.path)
        self.rows = index.open_table(self.path / index.ROWS, index.ROW)
        self.members = index.open_table(self.path / index.MEMBERS, index.MEMBER)
        self.frame_names = {name for name in self.manifest.members if name.startswith(FRAME_PREFIX)}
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

    __slots__ = ("_annotation", "_fields", "_members", "dataset", "record", "row")

    def __init__(self, dataset: Dataset, row: int) -> None:
        self.dataset, self.row = dataset, row
        # `record` is equal for rows that share their members.
        self.record, count, self._annotation = dataset.rows.item(row)
        self._fields: dict[str, Any] | None = None
        names = dataset.manifest.members
        self._members: dict[str, tuple[int, int, int]] = {
            names[name]: (shard, offset, size)
            for shard, name, offset, size in dataset.members[self.record : self.record + count].tolist()
        }

    @property
    def frames(self) -> list[str]:
        """The names of the frame members, in time order."""
        is_frame = self.dataset.frame_names
        return [name for name in self._members if name in is_frame]

    @property
    def fields(self) -> dict[str, Any]:
        """The record's fields, with those of this sample's annotation."""
        if self._fields is None:
            try:
                fields = _parse_json(self.dataset.files.read(self._members[FIELDS_MEMBER]))
                annotations = fields.pop("annotations", None)
                if self._annotation != index.NO_ANNOTATION:
                    fields.update(annotations[self._annotation])
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise BadSample(f"damaged {FIELDS_MEMBER} member: {error}") from None
            self._fields = fields
        return self._fields

    def read(self, names: Iterable[str]) -> list[bytes]:
        """The bytes of these members."""
        read, members = self.dataset.files.read, self._members
        return [read(members[name]) for name in names]

    def locate(self) -> dict[str, Any]:
        """Where this sample is stored, for reports."""
        shard, offset, _ = next(iter(self._members.values()))
        tar_name = self.dataset.files.read((shard, offset - 512, 100))
        key = tar_name.partition(b".")[0].rstrip(b"\0").decode(errors="replace")
        return {"shard": str(self.dataset.files.path(shard)), "key": key, "row": self.row}


def _parse_json(payload: bytes) -> Any:
    try:
        return pydantic_core.from_json(payload)  # Four times as fast as the standard parser.
    except ValueError:
        return json.loads(payload)  # Also accepts lone surrogates, which web captions can hold.
