"""Local copies of remote bytes, shared by the processes of a machine."""

import fcntl
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from data_tools.errors import UserError
from data_tools.storage.checksums import Checksummed, StoredFile
from data_tools.storage.remote import Url
from data_tools.storage.spans import Span
from data_tools.util.files import sync

log = logging.getLogger(__name__)

_IDLE_SECONDS = 600
_SHARD = re.compile(r"[0-9a-f]{32}\.shard")
# Checkpoints and logs may share the cache's disk, so it leaves this much free, or else half of the room.
_SPARE_BYTES = 100 * 10**9

_indexes_in_memory: dict[str, Path] = {}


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
    """A checked copy that can be memory-mapped. It is kept in memory if the disk will not take it."""
    copies = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds-shard"
    if file.xxh128 in _indexes_in_memory:
        return _indexes_in_memory[file.xxh128]
    try:
        return _index_on_disk(folder / file.name, file, copies)
    except OSError as error:
        if error.filename == str(folder / file.name):
            raise
        log.warning("%s: cannot be written to (%s); keeping the index in memory", copies, error.strerror)
    with open(os.memfd_create(file.name), "wb") as memory:  # noqa: PTH123 (it has no path)
        _download(folder / file.name, file, memory)
        _indexes_in_memory[file.xxh128] = Path(f"/proc/self/fd/{os.dup(memory.fileno())}")
    return _indexes_in_memory[file.xxh128]


def _index_on_disk(url: Url, file: StoredFile, copies: Path) -> Path:
    """One process downloads it while the others wait."""
    path = copies / f"{file.xxh128}.npy"
    if _is_copy_of(path, file):
        return path
    with _locked(copies):
        if not _is_copy_of(path, file):
            partial = copies / f".{os.uname().nodename}.partial"
            try:
                with partial.open("wb") as local:
                    _download(url, file, local)
                sync(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path


def _is_copy_of(path: Path, file: StoredFile) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as copy:
        return Checksummed(copy).read_to_end().stored(file.name) == file


def _download(url: Url, file: StoredFile, target: IO[bytes]) -> None:
    with url.open("rb") as remote:
        download = Checksummed(remote)
        shutil.copyfileobj(download, target)
    if download.stored(file.name) != file:
        raise UserError(f"{url}: does not match its checksum; copy it again")


class ShardCache:
    """A sparse file per shard. The index's checksums tell what has been filled in, so it needs no records.

    An epoch reads everything once, so evicting the least recently used shard would never give a hit.
    Instead a dataset keeps the shards that got in first, and only the idle ones of others make room.
    It stops growing before it fills its disk, and at the first write that fails.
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
        if self._has_failed:
            return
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
            excess = sum(status.st_size for status in held.values()) + size - self._capacity(held)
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

    def _capacity(self, held: Mapping[Path, os.stat_result]) -> int:
        """The most that the cache may hold now: its limit, or less on a disk that is short of room."""
        filled = sum(status.st_blocks * 512 for status in held.values())
        room = shutil.disk_usage(self._folder).free + filled
        return min(self._limit, room - min(_SPARE_BYTES, room // 2))
