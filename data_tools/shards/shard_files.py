"""Byte ranges from a dataset's shards. What fails here is the storage, never one sample."""

import os
from collections.abc import Sequence
from pathlib import Path

from data_tools.errors import UserError
from data_tools.shards.pending import Current
from data_tools.storage.cache import ShardCache
from data_tools.storage.location import Location, follow, size_of
from data_tools.storage.remote import RemoteOptions, Url
from data_tools.storage.spans import Span
from data_tools.util.parallel import threaded_map

MAX_OPEN_FILES = 64
_TRANSFERS = 5
MAX_REMOTE_CHECKS = 256


class ShardFiles:
    def __init__(self, dataset: Current, options: RemoteOptions) -> None:
        self._open: dict[int, int] = {}
        # When each local shard was last written, as first seen.
        self._times: dict[int, int] = {}
        self._dataset = dataset
        folder = dataset.folder
        shards = dataset.manifest.shards
        self.folder, self.shards, self.options = folder, shards, options
        self.is_remote = isinstance(folder, Url) or any("://" in shard.name for shard in shards)
        self._cache = (
            ShardCache(options.cache, int(options.cache_gb * 1e9), shards) if options.cache else None
        )

    def path(self, shard: int) -> Location:
        name = self.shards[shard].name
        return follow(name, self._dataset.folder_of(name), self.options)

    def check(self, shard: int) -> None:
        path, expected = self.path(shard), self.shards[shard].bytes
        try:
            size = size_of(path)
        except FileNotFoundError:
            raise UserError(f"{path}: this shard is missing") from None
        if size != expected:
            raise UserError(f"{path}: has {size:,} bytes, but the manifest says {expected:,}; copy it again")
        if isinstance(path, Path):
            self._times.setdefault(shard, path.stat().st_mtime_ns)

    def check_unchanged(self, shard: int) -> None:
        """Refuse an open local shard that has been written since it was first checked."""
        if shard in self._open and os.fstat(self._open[shard]).st_mtime_ns != self._times[shard]:
            raise UserError(f"{self.path(shard)}: this shard was changed while in use")

    def check_all(self) -> None:
        """Check the size of every local shard, or of up to MAX_REMOTE_CHECKS evenly spaced remote ones."""
        count = len(self.shards)
        step = -(-count // MAX_REMOTE_CHECKS) if self.is_remote else 1
        # Counted from the end, which is what an interrupted copy lacks.
        chosen = sorted(range(count - 1, -1, -max(step, 1)))
        list(threaded_map(self.check, chosen, self.options.requests if self.is_remote else 1))

    def read(self, shard: int, offset: int, size: int) -> bytes:
        """From a local shard. Reads are positional, so forked loader workers can share the descriptors."""
        data = os.pread(self._open.get(shard) or self._open_shard(shard), size, offset)
        if len(data) != size:
            raise UserError(f"{self.path(shard)}: ends before byte {offset + size:,}, which the index needs")
        return data

    def fetch(self, spans: Sequence[Span]) -> list[bytes]:
        """From a remote shard: spans that follow one another, in one request. Any thread may call this."""
        shard = spans[0].shard
        found = self._cache.read(shard, spans) if self._cache else {}
        if missing := [at for at in range(len(spans)) if at not in found]:
            run = spans[missing[0] : missing[-1] + 1]
            found.update(enumerate(self._download(run), missing[0]))
            if self._cache:
                self._cache.write(shard, [(spans[at].start, found[at]) for at in missing])
        return [found[at] for at in range(len(spans))]

    def _download(self, spans: Sequence[Span]) -> list[bytes]:
        """Bytes that fail their checksum count as the shard's own only once they have come twice."""
        shard, start, url, last = spans[0].shard, spans[0].start, self.path(spans[0].shard), None
        if not isinstance(url, Url):
            raise UserError(f"{self.folder}: its shards must be all local or all remote")
        for _ in range(_TRANSFERS):
            try:
                data = url.read_range(start, spans[-1].stop)
            except FileNotFoundError:
                raise UserError(f"{url}: this shard is missing") from None
            parts = [data[span.start - start : span.stop - start] for span in spans]
            if data == last or all(map(Span.is_sound, spans, parts)):
                return parts
            if last is None:
                self.check(shard)
            last = data
        raise UserError(f"{url}: the storage keeps sending different bytes from byte {start:,}")

    def _open_shard(self, shard: int) -> int:
        self.check(shard)
        if len(self._open) >= MAX_OPEN_FILES:
            os.close(self._open.pop(next(iter(self._open))))
        self._open[shard] = os.open(Path(str(self.path(shard))), os.O_RDONLY)
        return self._open[shard]

    def __del__(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
