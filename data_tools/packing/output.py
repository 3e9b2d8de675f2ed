"""The folder that a dataset is written to. Unfinished work never opens, and never harms what is there.

Files wait in a hidden folder, beside a receipt for each finished shard, and are moved up at the end. In a
store, where a move is a copy, they go straight to their place unless a dataset is there to be replaced.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from data_tools.errors import UserError
from data_tools.packing import replacing
from data_tools.packing.contents import Contents
from data_tools.packing.replacing import SKIPPED, own_files
from data_tools.shards import index, manifest
from data_tools.shards.manifest import UNFINISHED, Manifest
from data_tools.shards.pending import PENDING
from data_tools.storage.location import Location, names_in, size_of
from data_tools.util.files import naming, sync
from data_tools.util.work_folder import LOCK, holding

_DESCRIPTIONS = (index.ROWS, index.MEMBERS, SKIPPED)
_RECEIPT = ".receipt"
# Empty files in the work folder: what kind of command began it, and that it found no dataset to replace.
_PACKING, _INDEXING, _FRESH = "packing", "indexing", "fresh"
_WRITE_BUFFER = 1 << 20


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


@dataclass(frozen=True)
class Output:
    folder: Location
    is_staged: bool
    borrows_shards: bool
    overwrite: bool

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
    def scratch(self, name: str = "scratch") -> Iterator[Path]:
        """A local folder, which may not exist yet. After a kill the next try gets, and clears, the same."""
        if isinstance(self._work, Path):
            yield self._work / name
            return
        digest = hashlib.sha256(f"{os.getuid()} {self.folder} {name}".encode()).hexdigest()[:16]
        folder = Path(tempfile.gettempdir(), f"ds-shard-{digest}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.is_symlink() or folder.stat().st_uid != os.getuid():
            raise UserError(f"{folder}: belongs to someone else; set TMPDIR to a folder of your own")
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def once(self, number: int, job: str, work: Callable[[], Contents]) -> Contents:
        """Do a shard's work, unless an earlier command did. `job` identifies all that it depends on."""
        receipt, job = self._work / f"{number:06d}{_RECEIPT}", f"{job} {self.is_staged}"
        with suppress(FileNotFoundError):
            done = Contents.from_receipt(receipt.read_bytes(), job)
            if done and (self.borrows_shards or size_of(self._path(done.file.name)) == done.file.bytes):
                return done
        # The old receipt must not vouch for what is written next.
        if isinstance(receipt, Path):
            receipt.unlink(missing_ok=True)
        else:
            receipt.write_bytes(b"")  # An empty one tells the next try that this shard is not the user's.
        contents = work()
        receipt.write_bytes(contents.receipt(job))
        return contents

    def publish(self, content: Manifest) -> None:
        publish_together([(self, content)])

    def _prepare(self, content: Manifest) -> None:
        """Make the last checks, and remove what earlier tries wrote and this dataset does not have."""
        if len(content.text()) > manifest.MAX_BYTES:
            limit = f"{manifest.MAX_BYTES >> 20} MiB"
            raise UserError(f"{self.folder}: its manifest would be over {limit}; use larger shards")
        old = Manifest.find(self.folder)
        if old and not self.overwrite and old.text() != content.text():
            raise _already_exists(self.folder)
        if self.is_staged:
            return
        strays = _written_in_place(self.folder, self.borrows_shards) - own_files(content)
        for name in strays.intersection(names_in(self.folder)):
            (self.folder / name).unlink()
        for name in own_files(content).intersection(names_in(self._work)):
            (self._work / name).unlink()


def publish_together(finished: Sequence[tuple[Output, Manifest]]) -> None:
    """Replace one dataset, or the splits of one, in a single step."""
    for output, content in finished:
        output._prepare(content)
    replacing.replace_together([(output.folder, content) for output, content in finished])
    for output, _ in finished:
        _clear(output._work)


@contextmanager
def open_output(
    folder: Location, overwrite: bool, borrows_shards: bool = False, may_share: bool = False
) -> Iterator[Output]:
    """`open_outputs` for one dataset."""
    with open_outputs([folder], overwrite, borrows_shards, may_share) as (output,):
        yield output


@contextmanager
def open_outputs(
    folders: Sequence[Location], overwrite: bool, borrows_shards: bool = False, may_share: bool = False
) -> Iterator[list[Output]]:
    """Claim the folders of a dataset's splits, after settling whatever a killed command left in them.

    Args:
        folders: One folder, or several siblings.
        overwrite: Whether a dataset there may be replaced.
        borrows_shards: Whether only an index will be written.
        may_share: Whether the folders may hold other files. No file is ever removed but a dataset's own.
    """
    check = partial(_check, borrows_shards=borrows_shards, may_share=may_share)
    left = [names for names in map(_left_in, folders) if names is not None]
    # A first try that was killed after its commit has left a dataset. The same one may be written again.
    may_exist = overwrite or any(_FRESH in names for names in left)
    if not left:  # With nothing to settle, a refusal need not touch the folders.
        for folder in folders:
            check(folder, may_exist)
    with ExitStack() as stack:
        for folder in folders:
            if isinstance(folder, Path):
                work = folder / UNFINISHED
                stack.enter_context(holding(work, folder, partial(_is_worth_keeping, work)))
            replacing.recover(folder)
        if len(folders) > 1:
            replacing.remove_spent_markers(folders[0].parent)
        replaces = [check(folder, may_exist) for folder in folders]
        outputs = []
        for folder, has_dataset in zip(folders, replaces, strict=True):
            _mark(folder / UNFINISHED, borrows_shards, is_fresh=not has_dataset)
            outputs.append(Output(folder, has_dataset or isinstance(folder, Path), borrows_shards, overwrite))
        yield outputs


def _left_in(folder: Location) -> list[str] | None:
    """The names in a folder's work folder, or None if it has none."""
    if isinstance(folder, Path) and folder.is_file():
        raise UserError(f"{folder}: already exists as a file; name a new folder")
    present = names_in(folder if isinstance(folder, Path) else folder.impatient())
    return names_in(folder / UNFINISHED) if UNFINISHED in present else None


def _check(folder: Location, may_exist: bool, borrows_shards: bool, may_share: bool) -> bool:
    """Refuse a folder that must not be written to. Returns whether a dataset is there, to be replaced."""
    names = [name for name in names_in(folder) if not name.startswith(".")]
    old = Manifest.read(folder) if manifest.NAME in names else None
    if old and not may_exist:
        raise _already_exists(folder)
    if old and borrows_shards and not old.borrows_shards:
        raise UserError(f"{folder}: holds packed shards, which an index would not replace; name a new folder")
    ours = own_files(old) | {manifest.NAME} if old else _written_in_place(folder, borrows_shards)
    for name in names:
        if name not in ours and (not may_share or name in _DESCRIPTIONS):
            raise UserError(
                f"{folder}: already exists and holds other files, such as {name}; name a new folder"
            )
    return old is not None


def _already_exists(folder: Location) -> UserError:
    return UserError(f"{folder}: already exists; name a new folder, or pass --overwrite")


def _written_in_place(folder: Location, borrows_shards: bool) -> set[str]:
    """The names that unfinished work may have put straight into a store's folder."""
    left = [] if isinstance(folder, Path) else names_in(folder / UNFINISHED)
    names: set[str] = set(_DESCRIPTIONS) if _PACKING in left or _INDEXING in left else set()
    if _PACKING in left and not borrows_shards:
        names.update(f"shard-{name.removesuffix(_RECEIPT)}.tar" for name in left if name.endswith(_RECEIPT))
    return names


def _mark(work: Location, borrows_shards: bool, is_fresh: bool) -> None:
    """Mark the work as begun. That of the other kind of command is of no use, and is dropped."""
    if (_PACKING if borrows_shards else _INDEXING) in names_in(work):
        _clear(work)
    (work / (_INDEXING if borrows_shards else _PACKING)).write_bytes(b"")
    if is_fresh:
        (work / _FRESH).write_bytes(b"")


def _is_worth_keeping(work: Path) -> bool:
    """Finished shards are kept for the next try, and a commit's files always."""
    return (work / PENDING).exists() or any(work.glob(f"*{_RECEIPT}"))


def _clear(work: Location) -> None:
    for name in sorted(names_in(work), key=lambda name: name == _FRESH):
        path = work / name
        if isinstance(path, Path) and path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif name != LOCK:
            path.unlink()
