"""Read byte ranges from a dataset's shards. An error here is the storage's, and never one sample's."""

import math
import os
import resource
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from data_tools.errors import UserError
from data_tools.shards.pending import Current
from data_tools.storage.cache import ShardCache
from data_tools.storage.location import Location, follow, size_of
from data_tools.storage.remote import RemoteOptions, Url
from data_tools.storage.spans import Span
from data_tools.util.parallel import threaded_map

# A lane reads from about 128 shards at a time, and a rank may have dozens of lanes.
MAX_OPEN_FILES = 8192
_MAX_TRANSFERS = 5
MAX_REMOTE_CHECKS = 256

# Each shard that this process has opened, oldest first: its dataset's descriptors, and its number.
_opened: deque[tuple[dict[int, int], int]] = deque()


def allow_more_open_files() -> None:
    """Raise this process's soft limit on open files, as far as shards can use it and the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * MAX_OPEN_FILES, hard)), hard))


class ShardFiles:
    """The tar shards of one dataset, local or remote, addressed by their position in the manifest."""

    def __init__(self, dataset: Current, options: RemoteOptions) -> None:
        self._descriptors: dict[int, int] = {}
        # When each local shard was last written, as first seen.
        self._modified_at: dict[int, int] = {}
        self._dataset = dataset
        self.shards = dataset.manifest.shards
        self.options = options
        self.is_remote = isinstance(dataset.folder, Url) or any("://" in shard.name for shard in self.shards)
        self._cache = (
            ShardCache(options.cache, int(options.cache_gb * 1e9), self.shards) if options.cache else None
        )

    def path(self, shard: int) -> Location:
        """Return a shard's path or URL."""
        name = self.shards[shard].name
        return follow(name, self._dataset.folder_of(name), self.options)

    def check(self, shard: int) -> None:
        """Raise UserError if a shard is missing, or its size is not the one in the manifest."""
        path = self.path(shard)
        expected = self.shards[shard].bytes
        try:
            size = size_of(path)
        except FileNotFoundError:
            raise UserError(f"{path}: this shard is missing") from None
        if size != expected:
            raise UserError(f"{path}: has {size:,} bytes, but the manifest says {expected:,}; copy it again")
        if isinstance(path, Path):
            self._modified_at.setdefault(shard, path.stat().st_mtime_ns)

    def check_unchanged(self, shard: int) -> None:
        """Refuse an open local shard that has been written since it was first checked."""
        if (
            shard in self._descriptors
            and os.fstat(self._descriptors[shard]).st_mtime_ns != self._modified_at[shard]
        ):
            raise UserError(f"{self.path(shard)}: this shard was changed while in use")

    def check_all(self) -> None:
        """Check the size of every local shard, or of up to MAX_REMOTE_CHECKS evenly spaced remote ones."""
        count = len(self.shards)
        step = math.ceil(count / MAX_REMOTE_CHECKS) if self.is_remote else 1
        # Count from the end, which is what an interrupted copy lacks.
        chosen = sorted(range(count - 1, -1, -max(step, 1)))
        list(threaded_map(self.check, chosen, self.options.requests if self.is_remote else 1))

    def read(self, shard: int, offset: int, size: int) -> bytes:
        """Read a range of a local shard. Reads are positional, so forked workers can share a descriptor."""
        data = os.pread(self._descriptors.get(shard) or self._open_shard(shard), size, offset)
        if len(data) != size:
            raise UserError(f"{self.path(shard)}: ends before byte {offset + size:,}, which the index needs")
        return data

    def fetch(self, spans: Sequence[Span]) -> list[bytes]:
        """Return the content of adjoining spans of a remote shard, from the cache or in one request.

        Any thread may call this.
        """
        shard = spans[0].shard
        found = self._cache.read(shard, spans) if self._cache else {}
        missing = [index for index in range(len(spans)) if index not in found]
        if missing:
            run = spans[missing[0] : missing[-1] + 1]
            found.update(enumerate(self._download(run), missing[0]))
            if self._cache:
                self._cache.write(shard, [(spans[index].start, found[index]) for index in missing])
        return [found[index] for index in range(len(spans))]

    def _download(self, spans: Sequence[Span]) -> list[bytes]:
        """Download adjoining spans, and try again if they fail their checksums.

        Wrong bytes are returned once the same ones have come twice, as the shard itself must then hold them.
        """
        shard, start, *_ = spans[0]
        url = self.path(shard)
        previous = None
        if not isinstance(url, Url):
            raise UserError(f"{self._dataset.folder}: its shards must be all local or all remote")
        for _ in range(_MAX_TRANSFERS):
            try:
                data = url.read_range(start, spans[-1].stop)
            except FileNotFoundError:
                raise UserError(f"{url}: this shard is missing") from None
            parts = [data[span.start - start : span.stop - start] for span in spans]
            if data == previous or all(map(Span.matches_checksums, spans, parts)):
                return parts
            if previous is None:
                self.check(shard)
            previous = data
        raise UserError(f"{url}: the storage keeps sending different bytes from byte {start:,}")

    def _open_shard(self, shard: int) -> int:
        """Check and open a local shard, and close the oldest ones if the process has too many open.

        All datasets together take at most half of the descriptors that the process may have.
        """
        self.check(shard)
        limit = min(MAX_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        while len(_opened) >= limit:
            descriptors, oldest = _opened.popleft()
            if oldest in descriptors:
                os.close(descriptors.pop(oldest))
        self._descriptors[shard] = os.open(Path(str(self.path(shard))), os.O_RDONLY)
        _opened.append((self._descriptors, shard))
        return self._descriptors[shard]

    def __del__(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
