"""Local copies of remote bytes, shared by the processes of a machine."""

import fcntl
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from data_tools.checksums import Checksummed
from data_tools.errors import UserError
from data_tools.files import naming, sync
from data_tools.manifest import StoredFile
from data_tools.storage.remote import Url
from data_tools.storage.spans import Span

log = logging.getLogger(__name__)

_IDLE_SECONDS = 600
_SHARD = re.compile(r"[0-9a-f]{32}\.shard")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        with suppress(OSError):  # Some cluster file systems have no locks. Work may then be done twice.
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):  # Closing would not do, if another thread has forked meanwhile.
                fcntl.flock(lock, fcntl.LOCK_UN)


def local_index(folder: Url, file: StoredFile) -> Path:
    """A copy that can be memory-mapped. One process downloads it while the others wait."""
    copies = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds-shard"
    path = copies / f"{file.xxh128}.npy"
    with _locked(copies):
        if not path.is_file() or path.stat().st_size != file.bytes:
            partial = copies / f".{os.uname().nodename}.partial"
            with (folder / file.name).open("rb") as remote, naming(partial), partial.open("wb") as local:
                shutil.copyfileobj(download := Checksummed(remote), local)
            if download.stored(file.name) != file:
                raise UserError(f"{folder / file.name}: does not match its checksum; copy it again")
            sync(partial)
            partial.replace(path)
    return path


class ShardCache:
    """A sparse file per shard. The index's checksums tell what has been filled in, so it needs no records.

    An epoch reads everything once, so evicting the least recently used shard would never give a hit.
    Instead a dataset keeps the shards that got in first, and only the idle ones of others make room.
    """

    def __init__(self, folder: Path, limit: int, shards: Sequence[StoredFile]) -> None:
        self._folder, self._limit, self._shards = folder, limit, shards
        self._refused: dict[int, float] = {}
        self._has_failed = False

    def read(self, shard: int, spans: Sequence[Span]) -> dict[int, bytes]:
        """The spans that are here, by their position in `spans`."""
        path = self._path(shard)
        try:
            with path.open("rb", buffering=0) as file:
                parts = [os.pread(file.fileno(), span.stop - span.start, span.start) for span in spans]
        except OSError:
            return {}
        with suppress(OSError):
            os.utime(path)
        # A hole has no tar header, even where it could pass for a member of zeros.
        return {
            at: part for at, part in enumerate(parts) if part[:1].strip(b"\0") and spans[at].is_sound(part)
        }

    def write(self, shard: int, parts: Sequence[tuple[int, bytes]]) -> None:
        try:
            if self._path(shard).exists() or self._admit(shard):
                with self._path(shard).open("r+b", buffering=0) as file:
                    for start, content in parts:
                        os.pwrite(file.fileno(), content, start)
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                log.warning("%s: cannot write to the cache (%s); reading on", self._folder, error.strerror)

    def _path(self, shard: int) -> Path:
        return self._folder / f"{self._shards[shard].xxh128}.shard"

    def _admit(self, shard: int) -> bool:
        """Reserves the shard's whole size, so that the limit holds however many processes write."""
        now, size = time.time(), self._shards[shard].bytes
        if now - self._refused.get(shard, 0) < _IDLE_SECONDS:
            return False
        with _locked(self._folder):
            held = {path: path.stat() for path in self._folder.iterdir() if _SHARD.fullmatch(path.name)}
            if self._path(shard) in held:
                return True
            own = {file.xxh128 for file in self._shards}
            idle = [
                path for path in held if path.stem not in own and now - held[path].st_mtime > _IDLE_SECONDS
            ]
            excess = sum(status.st_size for status in held.values()) + size - self._limit
            if excess > sum(held[path].st_size for path in idle):
                self._refused[shard] = now
                return False
            for path in sorted(idle, key=lambda path: held[path].st_mtime):
                if excess > 0:
                    path.unlink()
                    excess -= held[path].st_size
            with self._path(shard).open("xb") as file:
                file.truncate(size)
        return True
