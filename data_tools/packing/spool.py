"""Keep the pictures that a source embeds, or that are downloaded, on disk until they are packed."""

import os
from pathlib import Path
from typing import NamedTuple

import xxhash

from data_tools.errors import BadSample
from data_tools.shards.record import MAX_MEMBER_BYTES
from data_tools.util.files import naming


class Spooled(NamedTuple):
    """A file's bytes inside a spool. `name` is what the source calls it, and `digest` hashes its content."""

    name: str
    digest: bytes
    spool: str
    offset: int
    size: int

    def __str__(self) -> str:
        return self.name

    def read(self) -> bytes:
        """Return the file's bytes."""
        with Path(self.spool).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.size, self.offset)


class Spool:
    """One scratch file that holds many, since a million small ones would be slow on a network disk.

    The same files in the same order get the same places, so a rerun keeps the shards that it had finished.
    """

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "spool"
        self._size = 0

    def add(self, name: str, payload: bytes) -> Spooled:
        """Append a file, and return where it is."""
        if len(payload) > MAX_MEMBER_BYTES:
            raise BadSample(f"{name}: over the {MAX_MEMBER_BYTES >> 30} GiB limit for a file")
        if not self._size:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        with naming(self._path), self._path.open("ab" if self._size else "wb") as file:
            file.write(payload)
        offset = self._size
        self._size += len(payload)
        return Spooled(name, xxhash.xxh3_128_digest(payload), str(self._path), offset, len(payload))
