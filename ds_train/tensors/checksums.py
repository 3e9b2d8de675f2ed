"""Take and check the size and CRC-32 of each file of a checkpoint or export."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypedDict

from zlib_ng.zlib_ng import crc32

from data_tools.util.files import naming
from ds_train.util.byte_progress import advance

_CHUNK_BYTES = 4 << 20


class Checksum(TypedDict):
    """A file's size and CRC-32, as a header lists them."""

    bytes: int
    crc32: int


class ChecksumWriter:
    """A new file that takes its own checksum, on another thread, as it is written.

    Args:
        path: The file to create.
        durable: Whether to flush it to the disk when it is closed.
        on_progress: Is called every few megabytes.
    """

    def __init__(
        self, path: Path, *, durable: bool = False, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._path = path
        self._durable = durable
        self._on_progress = on_progress
        self._file = path.open("wb", buffering=0)
        self._crc_thread = ThreadPoolExecutor(1, "checksum")
        self._error: OSError | None = None
        self.checksum = Checksum(bytes=0, crc32=0)

    def write(self, data: Any) -> int:
        """Write all of a bytes-like object, and return its size."""
        whole = memoryview(data).cast("B") if len(data) else memoryview(b"")
        for start in range(0, len(whole), _CHUNK_BYTES):
            chunk = whole[start : start + _CHUNK_BYTES]
            summed = self._crc_thread.submit(crc32, chunk, self.checksum["crc32"])
            self._write_all(chunk)
            self.checksum = Checksum(bytes=self.checksum["bytes"] + len(chunk), crc32=summed.result())
            self._on_progress()
        return len(whole)

    def _write_all(self, rest: memoryview) -> None:
        """Write a whole chunk, and remember the first error, which `__exit__` raises again."""
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._error = self._error or error
            raise

    def flush(self) -> None:
        """Do nothing, as nothing is buffered. `torch.save` calls this."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with naming(self._path), self._file, self._crc_thread:
            if self._error:  # torch.save would hide it behind an error of its own.
                raise self._error from None
            if self._durable and not error_type:
                os.fsync(self._file.fileno())


def checksum_of(path: Path) -> Checksum:
    """Read a file, and return its size and CRC-32."""
    found = Checksum(bytes=0, crc32=0)
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    with naming(path), path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            found = Checksum(bytes=found["bytes"] + size, crc32=crc32(buffer[:size], found["crc32"]))
            advance(size)
    return found


def size_problem(path: Path, expected: Checksum) -> str | None:
    """Return a message if a file is missing or has the wrong size, and otherwise None."""
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return f"{path}: missing"
    return None if size == expected["bytes"] else f"{path}: damaged: {size:,} bytes of {expected['bytes']:,}"


def problem(path: Path, expected: Checksum) -> str | None:
    """Return a message if a file is missing or does not match its checksum, and otherwise None.

    An error in reading is raised and not returned, because the file itself may be sound.
    """
    found = size_problem(path, expected)
    if not found and checksum_of(path) != expected:
        return f"{path}: damaged: it does not match its checksum"
    return found
