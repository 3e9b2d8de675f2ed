"""Write one tar shard and note where each member landed."""

import hashlib
import json
import os
import tarfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from data_tools import index
from data_tools.manifest import StoredFile
from data_tools.record import FIELDS_MEMBER, FRAME_PREFIX, Record


@dataclass
class Shard:
    file: StoredFile
    records: int
    fields: Counter[str]
    names: list[str]
    members: np.ndarray
    rows: dict[str, np.ndarray]


class ShardWriter:
    """Plain ustar with fixed times and owners, so equal records give equal bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._checksum = hashlib.sha256()
        self._size = self._records = 0
        self._fields: Counter[str] = Counter()
        self._names: dict[str, int] = {}
        self._members: list[tuple[int, int, int, int]] = []
        self._rows: dict[str, list[tuple[int, int, int]]] = {}

    def add(self, key: str, record: Record) -> None:
        first = len(self._members)
        fields = {**record.fields, "annotations": record.annotations} if record.annotations else record.fields
        self._add_member(key, FIELDS_MEMBER, json.dumps(fields, separators=(",", ":")).encode())
        for number, (extension, payload) in enumerate(record.frames):
            self._add_member(key, f"{FRAME_PREFIX}{number:03d}.{extension}", payload)
        rows = self._rows.setdefault(record.group, [])
        for annotation in record.samples or [index.NO_ANNOTATION]:
            rows.append((first, len(self._members) - first, annotation))
            own = record.annotations[annotation] if record.samples else {}
            self._fields.update({**record.fields, **own}.keys())
        self._records += 1

    def finish(self) -> Shard:
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        self._file.flush()
        os.fsync(self._file.fileno())
        return Shard(
            StoredFile(Path(self._file.name).name, self._size, self._checksum.hexdigest()),
            self._records,
            self._fields,
            list(self._names),
            np.array(self._members, index.MEMBER),
            {group: np.array(rows, index.ROW) for group, rows in self._rows.items()},
        )

    def _add_member(self, key: str, name: str, payload: bytes) -> None:
        header = tarfile.TarInfo(f"{key}.{name}")
        header.size = len(payload)
        self._write(header.tobuf(tarfile.USTAR_FORMAT))
        self._members.append((0, self._names.setdefault(name, len(self._names)), self._size, len(payload)))
        self._write(payload)
        self._write(bytes(-len(payload) % tarfile.BLOCKSIZE))

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._checksum.update(data)
        self._size += len(data)
