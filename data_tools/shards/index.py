"""The offset index: two NumPy tables.

A row is one training sample: a run of entries in the member table, and which of the record's annotations
it uses. Several rows may share members, so twenty captions store their video once, and overlapping clips
their frames.
"""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO

import numpy as np
import xxhash

from data_tools.storage.checksums import Checksummed, StoredFile

ROWS, MEMBERS = "index-rows.npy", "index-members.npy"
ROW = np.dtype([("first", "<u8"), ("count", "<u4"), ("annotation", "<i4")])
# In touch data, rows also have hashes of two names, so that partners are found without reading a shard.
TAGGED_ROW = np.dtype([*ROW.descr, ("item", "<u8"), ("sensor", "<u8")])
MEMBER = np.dtype([("name", "<u4"), ("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("crc", "<u4")])
NO_ANNOTATION = -1
# The name of a row's first member if its tar header is longer than a block. It covers the rest of the header.
LONG_HEADER = "/"


def tag_of(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"))


class IndexWriter:
    """Collects each shard's tables on disk, so memory does not grow with the dataset."""

    def __init__(self) -> None:
        self.names: dict[str, int] = {}
        self._members = self._spool()
        self._rows: dict[str, IO[bytes]] = {}
        self._row = ROW

    def _spool(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def add(self, shard: int, names: list[str], members: np.ndarray, rows: dict[str, np.ndarray]) -> None:
        """Append one shard's tables, which number their names and members from zero."""
        positions = np.array([self.names.setdefault(name, len(self.names)) for name in names])
        members["shard"], members["name"] = shard, positions[members["name"]]
        for group, table in rows.items():
            self._row = table.dtype
            table["first"] += self._members.tell() // MEMBER.itemsize
            if group not in self._rows:
                self._rows[group] = self._spool()
            self._rows[group].write(table.tobytes())
        self._members.write(members.tobytes())

    @property
    def groups(self) -> dict[str, int]:
        return {group: self._rows[group].tell() // self._row.itemsize for group in sorted(self._rows)}

    def finish(self, create: Callable[[str], AbstractContextManager[IO[bytes]]]) -> list[StoredFile]:
        tables = (
            (ROWS, self._row, [self._rows[group] for group in self.groups]),
            (MEMBERS, MEMBER, [self._members]),
        )
        saved = []
        for name, dtype, parts in tables:
            length = sum(part.tell() for part in parts) // dtype.itemsize
            with create(name) as file:
                out = Checksummed(file)
                header = {"descr": dtype.descr, "fortran_order": False, "shape": (length,)}
                np.lib.format.write_array_header_1_0(out, header)
                for part in parts:
                    with part:
                        part.seek(0)
                        shutil.copyfileobj(part, out)
            saved.append(out.stored(name))
        return saved
