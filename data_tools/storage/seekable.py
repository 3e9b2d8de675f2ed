"""Open a local or remote file for reading at any place, as Parquet and ZIP readers need."""

import io
import os
from pathlib import Path
from typing import Any

from data_tools.storage.location import Location
from data_tools.storage.remote import Url

_REQUEST_BYTES = 8 << 20


def open_seekable(file: Location) -> io.BufferedReader:
    """Open a file. A remote one is never saved: each stretch is fetched when it is read."""
    return file.open("rb") if isinstance(file, Path) else io.BufferedReader(_Ranges(file), _REQUEST_BYTES)


class _Ranges(io.RawIOBase):
    """A remote file, each read of which is one request."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._size = url.impatient().size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            buffer[:count] = self._url.read_range(self._position, self._position + count)
        self._position += count
        return count
