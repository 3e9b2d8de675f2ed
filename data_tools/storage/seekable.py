"""Open a local or remote file for reading at any place, as Parquet and ZIP readers need."""

import io
import os
from pathlib import Path
from typing import Any

from data_tools.storage.location import Location
from data_tools.storage.remote import Url

# Requests grow from the first size to the second while a file is read in order.
_LEAST_BYTES, _MOST_BYTES = 64 << 10, 8 << 20


def open_seekable(file: Location) -> io.BufferedReader:
    """Open a file. A remote one is never saved: each stretch is fetched when it is read."""
    return file.open("rb") if isinstance(file, Path) else io.BufferedReader(_Ranges(file))


class _Ranges(io.RawIOBase):
    """A remote file, with the answer to the last request kept."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._size = url.impatient().size()
        self._position = 0
        self._start = 0
        self._fetched = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        end = self._start + len(self._fetched)
        if not self._start <= self._position < end:
            ahead = min(4 * len(self._fetched), _MOST_BYTES) if self._position == end else 0
            stop = min(self._position + max(len(buffer), ahead, _LEAST_BYTES), self._size)
            self._fetched = self._url.read_range(self._position, stop)
            self._start = self._position
        piece = memoryview(self._fetched)[self._position - self._start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
