"""Byte ranges from a dataset's shards."""

import os
from pathlib import Path

from data_tools.errors import UserError
from data_tools.manifest import StoredFile

MAX_OPEN_FILES = 64


class ShardFiles:
    """Keeps a few shards open. Reads are positional, so forked loader workers can share the descriptors."""

    def __init__(self, folder: Path, shards: list[StoredFile]) -> None:
        self._open: dict[int, int] = {}
        self.folder, self.shards = folder, shards

    def path(self, shard: int) -> Path:
        return self.folder / self.shards[shard].name

    def read(self, place: tuple[int, int, int]) -> bytes:
        shard, offset, size = place
        data = os.pread(self._open.get(shard) or self._open_shard(shard), size, offset)
        if len(data) != size:
            raise UserError(f"{self.path(shard)}: ends before byte {offset + size:,}, which the index needs")
        return data

    def check(self, shard: int) -> None:
        """A missing or cut shard is a fault of the storage, never of one sample."""
        path, expected = self.path(shard), self.shards[shard].bytes
        if not path.resolve().is_file() or Path(self.shards[shard].name).name != self.shards[shard].name:
            raise UserError(f"{path}: this shard is missing from the dataset's folder")
        if (size := path.stat().st_size) != expected:
            raise UserError(f"{path}: has {size:,} bytes, but the manifest says {expected:,}; copy it again")

    def _open_shard(self, shard: int) -> int:
        self.check(shard)
        if len(self._open) >= MAX_OPEN_FILES:
            os.close(self._open.pop(next(iter(self._open))))
        self._open[shard] = os.open(self.path(shard), os.O_RDONLY)
        return self._open[shard]

    def __del__(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
