"""One table of an index, checked when it is opened, and never changed under its reader."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from data_tools.errors import UserError
from data_tools.storage.cache import local_index
from data_tools.storage.checksums import Checksummed, StoredFile
from data_tools.storage.location import Location

# A table of up to this size is copied into memory. A larger one stays on disk, and is watched.
MAX_COPIED_BYTES = 32 << 20


class Table:
    """The entries of a local `.npy` file that matches `expected`."""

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
                if not self._matches(io.BytesIO(content)):
                    raise self._damaged()
                dtype, count, self._start = self._layout(io.BytesIO(content), dtypes)
                self._entries = np.frombuffer(content, dtype, count, self._start)
            else:
                self._check_once(file)
                dtype, count, self._start = self._layout(file, dtypes)
                # A plain view indexes several times faster than np.memmap.
                self._entries = np.asarray(np.memmap(file, dtype, "r", self._start, (count,)))
                self._descriptor = os.dup(file.fileno())

    def __len__(self) -> int:
        return len(self._entries)

    def whole(self) -> np.ndarray:
        """All entries, read-only."""
        self._check_unchanged()
        return self._entries

    def take(self, start: int, count: int) -> np.ndarray:
        """Up to `count` entries from `start` on."""
        if self._descriptor is None:
            return self._entries[start : start + count]
        # Not through the map: touching it while the file is being copied over would kill the process.
        size = self._entries.itemsize
        content = os.pread(self._descriptor, count * size, self._start + start * size)
        if self._check_unchanged():
            return self.take(start, count)
        return np.frombuffer(content, self._entries.dtype)

    def _check_unchanged(self) -> bool:
        """Refuse a file whose content has changed. Returns whether it was touched, or rewritten the same."""
        if self._descriptor is None:
            return False
        stamp = _stamp(self._descriptor)
        if stamp == self._stamp:
            return False
        # Opened anew, because forked workers share the position of the descriptor.
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            if os.path.sameopenfile(file.fileno(), self._descriptor) and self._matches(file):
                self._stamp = stamp
                return True
        raise UserError(f"{self._path}: this index was changed while in use")

    def _check_once(self, file: BinaryIO) -> None:
        """Read a large file through, unless this user has done so since it was last written."""
        status = os.fstat(file.fileno())
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        note = cache / "ds-shard" / f"{self._expected.xxh128}-{status.st_ino}.checked"
        times = f"{status.st_mtime_ns} {status.st_ctime_ns}".encode()
        with suppress(OSError):
            if note.read_bytes() == times:
                return
        if not self._matches(file):
            raise self._damaged()
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(times)

    def _matches(self, file: BinaryIO) -> bool:
        return Checksummed(file).read_to_end().stored(self._expected.name) == self._expected

    def _layout(self, file: BinaryIO, dtypes: tuple[np.dtype, ...]) -> tuple[np.dtype, int, int]:
        """The type and number of the entries, and the byte at which they start."""
        file.seek(0)
        with suppress(ValueError):
            np.lib.format.read_magic(file)
            (count,), _, dtype = np.lib.format.read_array_header_1_0(file)
            if dtype in dtypes and file.tell() + count * dtype.itemsize == self._expected.bytes:
                return dtype, count, file.tell()
        raise UserError(f"{self._path}: not a ds-shard index")

    def _damaged(self) -> UserError:
        return UserError(
            f"{self._path}: damaged index: it does not match its checksum; copy or pack the dataset again"
        )

    def __del__(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def open_table(folder: Location, files: list[StoredFile], name: str, *dtypes: np.dtype) -> Table:
    """Open the table `name` among a manifest's `files`. A remote one is downloaded first."""
    file = next((file for file in files if file.name == name), None)
    if file is None:
        raise UserError(f"{folder}: damaged manifest: it does not list {name}")
    return Table(folder / name if isinstance(folder, Path) else local_index(folder, file), file, dtypes)


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
