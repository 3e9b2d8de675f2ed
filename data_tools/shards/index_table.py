"""Read one table of an index. It is checked when opened, and refused if it changes while in use."""

import io
import os
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from data_tools.errors import UserError
from data_tools.shards.pending import Current
from data_tools.storage.cache import local_index, user_cache
from data_tools.storage.checksums import StoredFile

# A table of up to this size is copied into memory. A larger one stays on disk, and is watched.
MAX_COPIED_BYTES = 32 << 20


class Table:
    """The entries of a local `.npy` file.

    Args:
        path: The file.
        expected: Its size and checksum, from the manifest.
        dtypes: The types that its entries may have.
    """

    def __init__(self, path: Path, expected: StoredFile, dtypes: tuple[np.dtype, ...]) -> None:
        self._path = path
        self._expected = expected
        # Open only while the entries stay on disk.
        self._descriptor: int | None = None
        with path.open("rb") as file:
            self._stamp = _stamp(file.fileno())
            if self._stamp[0] != expected.bytes:
                raise self._damaged()
            if expected.bytes <= MAX_COPIED_BYTES:
                content = file.read()
                if not self._expected.matches(io.BytesIO(content)):
                    raise self._damaged()
                dtype, count, self._start = read_layout(io.BytesIO(content), expected.bytes, dtypes, path)
                self._entries = np.frombuffer(content, dtype, count, self._start)
            else:
                self._check_once(file)
                dtype, count, self._start = read_layout(file, expected.bytes, dtypes, path)
                # A plain view indexes several times faster than np.memmap.
                self._entries = np.asarray(np.memmap(file, dtype, "r", self._start, (count,)))
                self._descriptor = os.dup(file.fileno())
        self.dtype = dtype

    def __len__(self) -> int:
        return len(self._entries)

    def whole(self) -> np.ndarray:
        """Return all entries, as a read-only array."""
        self._check_unchanged()
        return self._entries

    def take(self, start: int, count: int) -> np.ndarray:
        """Return up to `count` entries from `start` on."""
        if self._descriptor is None:
            return self._entries[start : start + count]
        # Touching the memory map while the file is being overwritten would kill the process, so use pread.
        size = self._entries.itemsize
        count = max(0, min(count, len(self) - start))
        content = os.pread(self._descriptor, count * size, self._start + start * size)
        if _stamp(self._descriptor) == self._stamp:
            return np.frombuffer(content, self._entries.dtype)
        self._check_unchanged()
        return self.take(start, count)  # The content is the same, but was read while it was being rewritten.

    def _check_unchanged(self) -> None:
        """Raise UserError if the file's content has changed. It may be touched, or rewritten the same."""
        if self._descriptor is None or _stamp(self._descriptor) == self._stamp:
            return
        stamp = _stamp(self._descriptor)
        # Open the file anew, because forked workers share the position of the descriptor.
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            if os.path.sameopenfile(file.fileno(), self._descriptor) and self._expected.matches(file):
                self._stamp = stamp
                return
        raise UserError(f"{self._path}: this index was changed while in use")

    def _check_once(self, file: BinaryIO) -> None:
        """Verify a large file's checksum, unless this user has done so since it was last written."""
        status = os.fstat(file.fileno())
        note = user_cache() / f"{self._expected.xxh128}-{status.st_ino}.checked"
        times = f"{status.st_mtime_ns} {status.st_ctime_ns}".encode()
        with suppress(OSError):
            if note.read_bytes() == times:
                return
        if not self._expected.matches(file):
            raise self._damaged()
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(times)

    def _damaged(self) -> UserError:
        """Build the error for a file that does not match its checksum."""
        return UserError(
            f"{self._path}: damaged index: it does not match its checksum; copy or pack the dataset again"
        )

    def __del__(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def open_table(dataset: Current, name: str, dtypes: tuple[np.dtype, ...]) -> Table:
    """Open the index file `name`, whose entries must have one of `dtypes`. A remote one is downloaded."""
    folder = dataset.folder_of(name)
    file = listed_file(dataset, name)
    return Table(folder / name if isinstance(folder, Path) else local_index(folder, file), file, dtypes)


def listed_file(dataset: Current, name: str) -> StoredFile:
    """Return the manifest's entry for the index file `name`."""
    file = next((file for file in dataset.manifest.index if file.name == name), None)
    if file is None:
        raise UserError(f"{dataset.folder_of(name)}: damaged manifest: it does not list {name}")
    return file


def read_layout(
    file: BinaryIO, size: int, dtypes: tuple[np.dtype, ...], origin: object
) -> tuple[np.dtype, int, int]:
    """Return the dtype and number of a `.npy` file's entries, and the byte at which they start."""
    file.seek(0)
    with suppress(ValueError, SyntaxError, TokenError):
        np.lib.format.read_magic(file)
        (count,), _, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype in dtypes and file.tell() + count * dtype.itemsize == size:
            return dtype, count, file.tell()
    raise UserError(f"{origin}: damaged index, or not a ds-shard index")


def _stamp(descriptor: int) -> tuple[int, int]:
    """Return an open file's size and modification time."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
