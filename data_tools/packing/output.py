"""The folder that a dataset is written to. Its manifest comes last, so unfinished work never opens.

Files wait in a hidden folder, beside a receipt for each finished shard, and are moved up at the end. In a
store, where a move is a copy, they go straight to their place unless a dataset is there to be replaced.
"""

import fcntl
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from data_tools import index, manifest
from data_tools.errors import UserError
from data_tools.files import naming, sync, write_atomically
from data_tools.manifest import UNFINISHED, Manifest
from data_tools.packing.contents import Contents
from data_tools.storage.location import Location, names_in, size_of

SKIPPED = "skipped.jsonl"
_DESCRIPTIONS = (index.ROWS, index.MEMBERS, SKIPPED)
_SHARD = re.compile(r"shard-\d{6,}\.tar")
_RECEIPT, _PACKING, _INDEXING = ".receipt", "packing", "indexing"
_WRITE_BUFFER = 1 << 20
_LOCK_SECONDS = 2.0


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


@dataclass(frozen=True)
class Output:
    folder: Location
    is_staged: bool
    borrows_shards: bool

    @property
    def _work(self) -> Location:
        return self.folder / UNFINISHED

    def _path(self, name: str) -> Location:
        return (self._work if self.is_staged else self.folder) / name

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """The file is safely stored once the block ends."""
        path = self._path(name)
        if isinstance(path, Path):
            with naming(path), path.open("wb", buffering=_WRITE_BUFFER) as file:
                yield file
            sync(path)
        else:
            with (
                naming(Path(tempfile.gettempdir())),
                tempfile.TemporaryFile(buffering=_WRITE_BUFFER) as spool,
            ):
                yield spool
                path.upload(spool)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        if isinstance(self._work, Path):
            yield self._work / "scratch"
        else:
            with tempfile.TemporaryDirectory() as folder:
                yield Path(folder)

    def once(self, number: int, job: str, work: Callable[[], Contents]) -> Contents:
        """Do a shard's work, unless an earlier command did. `job` identifies all that it depends on."""
        receipt, job = self._work / f"{number:06d}{_RECEIPT}", f"{job} {self.is_staged}"
        with suppress(FileNotFoundError):
            done = Contents.from_receipt(receipt.read_bytes(), job)
            if done and (self.borrows_shards or size_of(self._path(done.file.name)) == done.file.bytes):
                return done
            receipt.unlink()  # It must not vouch for what is written next.
        contents = work()
        receipt.write_bytes(contents.receipt(job))
        return contents

    def publish(self, content: Manifest) -> None:
        own = [file.name for file in content.index + ([] if self.borrows_shards else content.shards)]
        own += [SKIPPED] if content.skipped else []
        present, kept = names_in(self.folder), set(own)
        if manifest.NAME in present:
            (self.folder / manifest.NAME).unlink()
        for name in present:
            if _is_own(name, self.borrows_shards) and name not in kept:
                (self.folder / name).unlink()
        for name in own if self.is_staged else ():
            self._path(name).replace(self.folder / name)  # type: ignore[arg-type]
        if isinstance(self.folder, Path):
            sync(self.folder)
            write_atomically(self.folder / manifest.NAME, content.text())
        else:
            (self.folder / manifest.NAME).write_bytes(content.text().encode())
        self._clear_work()

    def _clear_work(self) -> None:
        if isinstance(work := self._work, Path):
            shutil.rmtree(work, ignore_errors=True)
        else:
            for name in names_in(work):
                (work / name).unlink()


def _is_own(name: str, borrows_shards: bool) -> bool:
    return name in _DESCRIPTIONS or (not borrows_shards and bool(_SHARD.fullmatch(name)))


@contextmanager
def open_output(
    folder: Location, overwrite: bool, borrows_shards: bool = False, may_share: bool = False
) -> Iterator[Output]:
    """`may_share` allows other files in the folder. No file is ever removed but a dataset's own."""
    replaces = _check(folder, overwrite, borrows_shards, may_share)
    with _claim(folder / UNFINISHED, _INDEXING if borrows_shards else _PACKING):
        yield Output(folder, replaces or isinstance(folder, Path), borrows_shards)


def _check(folder: Location, overwrite: bool, borrows_shards: bool, may_share: bool) -> bool:
    """Whether a dataset is there, to be replaced."""
    if isinstance(folder, Path) and folder.is_file():
        raise UserError(f"{folder}: already exists as a file; name a new folder")
    present = names_in(folder if isinstance(folder, Path) else folder.impatient())
    names = [name for name in present if not name.startswith(".")]
    old = Manifest.read(folder) if manifest.NAME in names else None
    if old and not overwrite:
        raise UserError(f"{folder}: already exists; name a new folder, or pass --overwrite")
    if old and borrows_shards and not old.borrows_shards:
        raise UserError(f"{folder}: holds packed shards, which an index would not replace; name a new folder")
    # Tars that are only borrowed may have names like ours.
    owns_tars = not old.borrows_shards if old else _PACKING in names_in(folder / UNFINISHED)
    is_ours, spares_tars = old or UNFINISHED in present, borrows_shards or not owns_tars
    for name in names:
        if name == manifest.NAME or (is_ours and _is_own(name, spares_tars)):
            continue
        if not may_share or name in _DESCRIPTIONS:
            raise UserError(
                f"{folder}: already exists and holds other files, such as {name}; name a new folder"
            )
    return old is not None


@contextmanager
def _claim(work: Location, mark: str) -> Iterator[None]:
    """Mark the work as begun. A local folder is also locked against a second command."""
    if not isinstance(work, Path):
        (work / mark).write_bytes(b"")
        yield
        return
    created = [folder for folder in work.parents if not folder.exists()]
    work.mkdir(parents=True, exist_ok=True)
    with (work / mark).open("a") as lock:
        # The workers of a killed command hold the lock for a moment longer.
        deadline = time.monotonic() + _LOCK_SECONDS
        while not _lock(lock):
            if time.monotonic() > deadline:
                raise UserError(f"{work.parent}: another command is writing this dataset")
            time.sleep(0.02)
        try:
            yield
        except BaseException:
            # Finished shards are kept for the next try. With none, nothing is left behind.
            if not any(work.glob(f"*{_RECEIPT}")):
                shutil.rmtree(work, ignore_errors=True)
                with suppress(OSError):
                    for folder in created:
                        folder.rmdir()
            raise


def _lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some cluster file systems have no locks at all.
        return not isinstance(error, BlockingIOError)
    return True
