"""Keep local copies of remote indexes and shards, which the processes of a machine share."""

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
_INDEX_IDLE_SECONDS = 7 * 24 * 3600
_SHARD_NAME = re.compile(r"[0-9a-f]{32}\.shard")
# Checkpoints and logs may share the cache's disk, so it leaves this much free, or else half of the room.
_SPARE_BYTES = 100 * 10**9

_indexes_in_memory: dict[str, Path] = {}


def user_cache() -> Path:
    """Return the folder in which this user keeps copies of remote indexes."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds-shard"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a cache folder's lock, and wait for it if another process has it."""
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
    """Return the path of a checked local copy of a remote index file, downloading it if need be.

    The copy can be memory-mapped. It is kept in memory if the disk will not take it.
    """
    copies = user_cache()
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
    """Return a copy in the folder `copies`. One process downloads it while the others wait."""
    path = copies / f"{file.xxh128}.npy"
    if _is_copy_of(path, file):
        return path
    with _locked(copies):
        if not _is_copy_of(path, file):
            _remove_idle_indexes(copies)
            partial = copies / f".{os.uname().nodename}.partial"
            try:
                with partial.open("wb") as local:
                    _download(url, file, local)
                sync(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path


def _remove_idle_indexes(copies: Path) -> None:
    """Delete the copies that nobody has opened for a week. A process that has one open keeps its content."""
    for path in copies.glob("[0-9a-f]" * 32 + "*"):
        with suppress(OSError):
            status = path.stat()
            if time.time() - max(status.st_atime, status.st_mtime) > _INDEX_IDLE_SECONDS:
                path.unlink()


def _is_copy_of(path: Path, file: StoredFile) -> bool:
    """Return whether `path` exists, and has the size and checksum of `file`."""
    if not path.is_file():
        return False
    with path.open("rb") as copy:
        return file.matches(copy)


def _download(url: Url, file: StoredFile, target: IO[bytes]) -> None:
    """Copy a remote file into `target`, and check it against its checksum."""
    with url.open("rb") as remote:
        download = Checksummed(remote)
        shutil.copyfileobj(download, target)
    if download.stored(file.name) != file:
        raise UserError(f"{url}: does not match its checksum; copy it again")


class ShardCache:
    """Caches the parts of remote shards that have been read, in one sparse file per shard.

    The index's checksums tell which parts have been filled in, so the cache keeps no records of its own.

    An epoch reads everything once, so evicting the least recently used shard would never give a hit.
    Instead a dataset keeps the shards that got in first, and only idle shards of other datasets make room.
    The cache stops growing before it fills its disk, and at the first write that fails.
    """

    def __init__(self, folder: Path, limit: int, shards: Sequence[StoredFile]) -> None:
        self._folder = folder
        self._limit = limit  # In bytes.
        self._shards = shards
        self._refused_at: dict[int, float] = {}
        self._has_failed = False

    def read(self, shard: int, spans: Sequence[Span]) -> dict[int, bytes]:
        """Return the content of those spans that are cached, by their position in `spans`."""
        path = self._path(shard)
        try:
            with path.open("rb", buffering=0) as file:
                parts = [os.pread(file.fileno(), span.size, span.start) for span in spans]
        except OSError:
            return {}
        with suppress(OSError):
            os.utime(path)
        # A hole has no tar header, even where it could pass for a member of zeros.
        return {
            index: part
            for index, part in enumerate(parts)
            if part[:1].strip(b"\0") and spans[index].matches_checksums(part)
        }

    def write(self, shard: int, parts: Sequence[tuple[int, bytes]]) -> None:
        """Store parts of a shard, each given as its offset and content, if there is room."""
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
        """Return a shard's cache file. It is named by its checksum, so datasets can share it."""
        return self._folder / f"{self._shards[shard].xxh128}.shard"

    def _admit(self, shard: int) -> bool:
        """Create a shard's cache file, evicting idle shards if need be. Return whether there was room.

        The shard's whole size is reserved, so that the limit holds however many processes write.
        """
        now = time.time()
        size = self._shards[shard].bytes
        if now - self._refused_at.get(shard, 0) < _IDLE_SECONDS:
            return False
        with _locked(self._folder):
            held = {path: path.stat() for path in self._folder.iterdir() if _SHARD_NAME.fullmatch(path.name)}
            if self._path(shard) in held:
                return True
            own = {file.xxh128 for file in self._shards}
            idle = [
                path for path in held if path.stem not in own and now - held[path].st_mtime > _IDLE_SECONDS
            ]
            excess = sum(status.st_size for status in held.values()) + size - self._capacity(held)
            if excess > sum(held[path].st_size for path in idle):
                self._refused_at[shard] = now
                return False
            for path in sorted(idle, key=lambda path: held[path].st_mtime):
                if excess > 0:
                    path.unlink()
                    excess -= held[path].st_size
            with self._path(shard).open("xb") as file:
                file.truncate(size)
        return True

    def _capacity(self, held: Mapping[Path, os.stat_result]) -> int:
        """Return the bytes that the cache may hold now: its limit, or less on a crowded disk."""
        filled = sum(status.st_blocks * 512 for status in held.values())
        room = shutil.disk_usage(self._folder).free + filled
        return min(self._limit, room - min(_SPARE_BYTES, room // 2))
