"""The offset index, which is two NumPy tables: one of rows and one of tar members.

A row is one training sample. It names a run of entries in the member table, and which of the record's
annotations it uses. Several rows may share members, so twenty captions store their video once, and
overlapping clips store their frames once.
"""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO

import numpy as np
import xxhash

from data_tools.storage.checksums import Checksummed, StoredFile

ROWS = "index-rows.npy"
MEMBERS = "index-members.npy"
# A row's members are the `count` entries of the member table that start at `first`.
ROW = np.dtype([("first", "<u8"), ("count", "<u4"), ("annotation", "<i4")])
# In touch data, rows also have hashes of two names, so that partners are found without reading a shard.
TAGGED_ROW = np.dtype([*ROW.descr, ("item", "<u8"), ("sensor", "<u8")])
# `name` and `shard` are positions in the manifest's lists. `offset` is where the content starts in the shard.
MEMBER = np.dtype([("name", "<u4"), ("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("crc", "<u4")])
NO_ANNOTATION = -1
# The name of a row's first member if its tar header is longer than a block. It covers the rest of the header.
LONG_HEADER = "/"

# Opens a new file of the dataset for writing, given its name.
CreateFile = Callable[[str], AbstractContextManager[IO[bytes]]]


def tag_of(name: str) -> int:
    """Return the 64-bit hash that stands for an item's or a sensor's name in a tagged row."""
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"))


class IndexWriter:
    """Joins the tables of all shards into one index, on disk, so memory does not grow with the dataset."""

    def __init__(self) -> None:
        # Each member name, and the number that stands for it.
        self.names: dict[str, int] = {}
        self._members = tempfile.TemporaryFile()  # noqa: SIM115 (`finish` closes it)
        self._rows: dict[str, IO[bytes]] = defaultdict(tempfile.TemporaryFile)
        self._row_dtype = ROW

    def add(self, shard: int, names: list[str], members: np.ndarray, rows: dict[str, np.ndarray]) -> None:
        """Append one shard's tables. They count names and members from zero, and are renumbered in place.

        Args:
            shard: The shard's position in the manifest.
            names: The member names that `members` refers to.
            members: The shard's member table.
            rows: The shard's row table for each group of samples.
        """
        name_numbers = np.array([self.names.setdefault(name, len(self.names)) for name in names])
        members["name"] = name_numbers[members["name"]]
        members["shard"] = shard
        for group, table in rows.items():
            self._row_dtype = table.dtype
            table["first"] += self._members.tell() // MEMBER.itemsize
            self._rows[group].write(table.tobytes())
        self._members.write(members.tobytes())

    @property
    def groups(self) -> dict[str, int]:
        """The number of rows in each group so far, in the order in which the groups are saved."""
        return {group: self._rows[group].tell() // self._row_dtype.itemsize for group in sorted(self._rows)}

    def finish(self, create: CreateFile) -> list[StoredFile]:
        """Save both tables through `create`, and return their sizes and checksums."""
        rows = [self._rows[group] for group in self.groups]
        return [_save(create, ROWS, self._row_dtype, rows), _save(create, MEMBERS, MEMBER, [self._members])]


def _save(create: CreateFile, name: str, dtype: np.dtype, parts: list[IO[bytes]]) -> StoredFile:
    """Join temporary files of raw entries into one `.npy` file, and close them."""
    length = sum(part.tell() for part in parts) // dtype.itemsize
    with create(name) as file:
        out = Checksummed(file)
        header = {"descr": dtype.descr, "fortran_order": False, "shape": (length,)}
        np.lib.format.write_array_header_1_0(out, header)
        for part in parts:
            with part:
                part.seek(0)
                shutil.copyfileobj(part, out)
    return out.stored(name)
