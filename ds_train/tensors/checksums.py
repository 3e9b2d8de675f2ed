"""The size and CRC-32 of each file of a checkpoint or export."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypedDict

from zlib_ng.zlib_ng import crc32

from data_tools.util.files import naming

_CHUNK_BYTES = 4 << 20


class Checksum(TypedDict):
    bytes: int
    crc32: int


class ChecksumWriter:
    """A new file that sums what is written to it. It calls `on_progress` every few megabytes."""

    def __init__(
        self, path: Path, durable: bool = False, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._path, self._durable, self._on_progress = path, durable, on_progress
        self._file = path.open("wb", buffering=0)
        self._summer = ThreadPoolExecutor(1, "checksum")
        self._error: OSError | None = None
        self.checksum = Checksum(bytes=0, crc32=0)

    def write(self, data: Any) -> int:
        whole = memoryview(data).cast("B") if len(data) else memoryview(b"")
        for start in range(0, len(whole), _CHUNK_BYTES):
            chunk = whole[start : start + _CHUNK_BYTES]
            summed = self._summer.submit(crc32, chunk, self.checksum["crc32"])
            self._write_all(chunk)
            self.checksum = Checksum(bytes=self.checksum["bytes"] + len(chunk), crc32=summed.result())
            self._on_progress()
        return len(whole)

    def _write_all(self, rest: memoryview) -> None:
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._error = self._error or error
            raise

    def flush(self) -> None:
        """Nothing is buffered."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with naming(self._path), self._file, self._summer:
            if self._error:  # torch.save would hide it behind an error of its own.
                raise self._error from None
            if self._durable and not kind:
                os.fsync(self._file.fileno())


def checksum_of(path: Path) -> Checksum:
    found, buffer = Checksum(bytes=0, crc32=0), memoryview(bytearray(_CHUNK_BYTES))
    with naming(path), path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            found = Checksum(bytes=found["bytes"] + size, crc32=crc32(buffer[:size], found["crc32"]))
    return found


def size_problem(path: Path, expected: Checksum) -> str | None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return f"{path}: missing"
    return None if size == expected["bytes"] else f"{path}: damaged: {size:,} bytes of {expected['bytes']:,}"


def problem(path: Path, expected: Checksum) -> str | None:
    """An error in reading is raised and not returned, because the file itself may be sound."""
    if found := size_problem(path, expected):
        return found
    return None if checksum_of(path) == expected else f"{path}: damaged: it does not match its checksum"
