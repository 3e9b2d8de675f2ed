"""The offset index, which is two NumPy tables: one of rows and one of tar members.

A row is one training sample. It names a run of entries in the member table, and which of the record's
annotations it uses. Several rows may share members, so twenty captions store their video once, and
overlapping clips store their frames once.

A large index also has a checksum for each page of its tables, so that a reader needs only the pages it uses.
"""

import io
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import IO

import numpy as np
import xxhash
from zlib_ng.zlib_ng import crc32

from data_tools.storage.checksums import Checksummed, StoredFile

ROWS = "index-rows.npy"
MEMBERS = "index-members.npy"
# The CRC-32 of each page of the rows, and then of the members. Only an index above this size has them.
PAGES = "index-pages.npy"
MAX_UNPAGED_BYTES = 32 << 20
PAGE_ENTRIES = 1024
PAGE_CHECKSUM = np.dtype("<u4")
# A row's members are the `count` entries of the member table that start at `first`.
ROW = np.dtype([("first", "<u8"), ("count", "<u4"), ("annotation", "<i4")])
# In touch data, rows also have hashes of two names, so that partners are found without reading a shard.
TAGGED_ROW = np.dtype([*ROW.descr, ("item", "<u8"), ("sensor", "<u8")])
# `name` and `shard` are positions in the manifest's lists. `offset` is where the content starts in the shard.
MEMBER = np.dtype([("name", "<u4"), ("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("crc", "<u4")])
NO_ANNOTATION = -1
# Adopted samples have no annotations. Values below NO_ANNOTATION hold this many last digits of a numeric key.
KEY_DIGITS = 9
# The name of a row's first member if its tar header is longer than a block. It covers the rest of the header.
LONG_HEADER = "/"

# Opens a new file of the dataset for writing, given its name.
CreateFile = Callable[[str], AbstractContextManager[IO[bytes]]]


def tag_of(name: str) -> int:
    """Return the 64-bit hash that stands for an item's or a sensor's name in a tagged row."""
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"))


def key_annotation(key: str) -> int:
    """Return the `annotation` of an adopted sample, by which `subset` finds it in a Parquet table."""
    is_numeric = key.isascii() and key.isdecimal()
    return NO_ANNOTATION - 1 - int(key[-KEY_DIGITS:]) if is_numeric else NO_ANNOTATION


def key_numbers(annotations: np.ndarray) -> np.ndarray:
    """Return the numbers that `key_annotation` stored."""
    return NO_ANNOTATION - 1 - annotations


class IndexWriter:
    """Joins the tables of all shards into one index, on disk, so memory does not grow with the dataset."""

    def __init__(self) -> None:
        # Each member name, and the number that stands for it.
        self.names: dict[str, int] = {}
        self._members = tempfile.TemporaryFile()  # noqa: SIM115 (`finish` closes it)
        self._rows: dict[str, IO[bytes]] = defaultdict(tempfile.TemporaryFile)
        self._row_dtype = ROW
        self._has_keys = False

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
            self._has_keys |= bool((table["annotation"] < NO_ANNOTATION).any())
            table["first"] += self._members.tell() // MEMBER.itemsize
            self._rows[group].write(table.tobytes())
        self._members.write(members.tobytes())

    @property
    def groups(self) -> dict[str, int]:
        """The number of rows in each group so far, in the order in which the groups are saved."""
        return {group: self._rows[group].tell() // self._row_dtype.itemsize for group in sorted(self._rows)}

    def checksum_without_keys(self) -> str | None:
        """Return the XXH128 that the rows' file would have without key numbers, or None if it has none."""
        if not self._has_keys:
            return None
        header = io.BytesIO()
        _write_header(header, self._row_dtype, sum(self.groups.values()))
        checksum = xxhash.xxh3_128(header.getvalue())
        for group in self.groups:
            file = self._rows[group]
            file.seek(0)
            for content in iter(partial(file.read, PAGE_ENTRIES * self._row_dtype.itemsize), b""):
                rows = np.frombuffer(bytearray(content), self._row_dtype)
                rows["annotation"] = NO_ANNOTATION
                checksum.update(rows.tobytes())
        return checksum.hexdigest()

    def finish(self, create: CreateFile) -> list[StoredFile]:
        """Save the tables through `create`, and return their sizes and checksums."""
        rows = [self._rows[group] for group in self.groups]
        checksums = array("I")
        files = [
            _save(create, ROWS, self._row_dtype, rows, checksums),
            _save(create, MEMBERS, MEMBER, [self._members], checksums),
        ]
        if sum(file.bytes for file in files) > MAX_UNPAGED_BYTES:
            with create(PAGES) as file:
                out = Checksummed(file)
                _write_header(out, PAGE_CHECKSUM, len(checksums))
                out.write(np.asarray(checksums, PAGE_CHECKSUM).tobytes())
            files.append(out.stored(PAGES))
        return files


def _save(
    create: CreateFile, name: str, dtype: np.dtype, parts: list[IO[bytes]], checksums: "array[int]"
) -> StoredFile:
    """Join temporary files of raw entries into one `.npy` file, and append each page's CRC to `checksums`."""
    with create(name) as file:
        out = Checksummed(file)
        _write_header(out, dtype, sum(part.tell() for part in parts) // dtype.itemsize)
        for page in _pages(parts, PAGE_ENTRIES * dtype.itemsize):
            out.write(page)
            checksums.append(crc32(page))
    return out.stored(name)


def _write_header(out: Checksummed | IO[bytes], dtype: np.dtype, length: int) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": (length,)}
    np.lib.format.write_array_header_1_0(out, header)


def _pages(parts: list[IO[bytes]], size: int) -> Iterator[bytes]:
    """Yield the joined content of files in pieces of `size` bytes, and close them."""
    page = b""
    for part in parts:
        with part:
            part.seek(0)
            page += part.read(size - len(page))
            while len(page) == size:
                yield page
                page = part.read(size)
    if page:
        yield page
