"""A file's size and XXH128, taken as it is read or written. `xxhsum -H2` prints the same sum."""

import io
import re
from dataclasses import dataclass
from typing import IO

import xxhash

_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class StoredFile:
    # Relative to the dataset's folder. That of a borrowed shard may also be absolute, or a URL.
    name: str
    bytes: int
    xxh128: str

    def __post_init__(self) -> None:
        # Caches name their files by the checksum.
        if not re.fullmatch("[0-9a-f]{32}", self.xxh128) or not isinstance(self.bytes, int):
            raise ValueError(f"the size or checksum of {self.name!r} is not one")


class Checksummed:
    """Wraps a file that is only read, or only written, from its start."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._sum, self._position = file, xxhash.xxh3_128(), 0

    def tell(self) -> int:
        return self._position

    def write(self, data: bytes) -> int:
        self._file.write(data)
        return len(self._note(data))

    def read(self, size: int = _CHUNK_BYTES) -> bytes:
        return self._note(self._file.read(size))

    def seek(self, position: int) -> int:
        """Forwards, by reading. Stops at the end of the file."""
        if position < self._position:
            raise io.UnsupportedOperation("cannot seek backwards")
        while self._position < position and self.read(min(position - self._position, _CHUNK_BYTES)):
            pass
        return self._position

    def read_to_end(self) -> "Checksummed":
        while self.read():
            pass
        return self

    def stored(self, name: str) -> StoredFile:
        return StoredFile(name, self._position, self._sum.hexdigest())

    def _note(self, data: bytes) -> bytes:
        self._sum.update(data)
        self._position += len(data)
        return data
