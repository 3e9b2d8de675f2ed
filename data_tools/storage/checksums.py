"""Take a file's size and XXH128 checksum while it is read or written. `xxhsum -H2` prints the same sum."""

import io
import re
from dataclasses import dataclass
from typing import IO, Any

import xxhash

_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class StoredFile:
    """A file as a manifest lists it: its name, size and checksum."""

    # Relative to the dataset's folder. That of a borrowed shard may also be absolute, or a URL.
    name: str
    bytes: int
    xxh128: str

    def __post_init__(self) -> None:
        # Caches name their files by the checksum.
        if not re.fullmatch("[0-9a-f]{32}", self.xxh128) or not isinstance(self.bytes, int):
            raise ValueError(f"the size or checksum of {self.name!r} is not valid")

    def matches(self, file: IO[Any]) -> bool:
        """Read an open file to its end, and return whether it has this size and checksum."""
        return Checksummed(file).read_to_end().stored(self.name) == self


class Checksummed:
    """Wraps a file that is only read, or only written, from its start, and hashes all that passes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._hash = xxhash.xxh3_128()
        self._position = 0

    def tell(self) -> int:
        """Return the number of bytes that have passed."""
        return self._position

    def write(self, data: bytes) -> int:
        """Write and hash `data`."""
        self._file.write(data)
        return len(self._update(data))

    def read(self, size: int = _CHUNK_BYTES) -> bytes:
        """Read and hash up to `size` bytes."""
        return self._update(self._file.read(size))

    def seek(self, position: int) -> int:
        """Move forwards by reading, at most to the end of the file, and return the new position."""
        if position < self._position:
            raise io.UnsupportedOperation("cannot seek backwards")
        while self._position < position and self.read(min(position - self._position, _CHUNK_BYTES)):
            pass
        return self._position

    def read_to_end(self) -> "Checksummed":
        """Hash the rest of the file, and return this object."""
        while self.read():
            pass
        return self

    def stored(self, name: str) -> StoredFile:
        """Return the manifest's entry for the bytes that have passed."""
        return StoredFile(name, self._position, self._hash.hexdigest())

    def _update(self, data: bytes) -> bytes:
        """Hash and count `data`, and return it."""
        self._hash.update(data)
        self._position += len(data)
        return data
