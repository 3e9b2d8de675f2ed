"""Write into a dataset's folder so that unfinished work never opens, and never harms what is there.

Files wait in a hidden work folder, beside a receipt for each finished shard, and are moved up at the end. In
an object store, where a move is a copy, they go straight to their place unless a dataset is there to be
replaced.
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
from data_tools.shards.pending import PENDING, Pending
from data_tools.storage.location import Location, names_in, size_of
from data_tools.util.files import naming, sync
from data_tools.util.parts import sharing
from data_tools.util.work_folder import LOCK, holding

_DESCRIPTIONS = (index.ROWS, index.MEMBERS, index.PAGES, SKIPPED)
_RECEIPT = ".receipt"
# Empty files in the work folder: what kind of command began it, and that it found no dataset to replace.
_PACKING, _INDEXING, _FRESH = "packing", "indexing", "fresh"
_WRITE_BUFFER = 1 << 20


def shard_name(number: int) -> str:
    """Return the file name of a shard."""
    return f"shard-{number:06d}.tar"


@dataclass(frozen=True)
class Output:
    """A folder that this command has claimed for a dataset.

    Attributes:
        folder: Where the dataset will be.
        is_staged: Whether files wait in the work folder until they are published.
        borrows_shards: Whether only an index is written, over tars that exist already.
        overwrite: Whether a dataset that is there may be replaced.
    """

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
        """Open one of the dataset's files for writing. The file is safely stored once the block ends."""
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
        """Yield a local scratch folder, which may not exist yet.

        The path is the same on every try, so what a killed command left there is cleared by the next.
        """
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
        """Make a shard by calling `work`, unless an earlier command left a receipt for the same job.

        Args:
            number: The shard's number.
            job: Text that identifies all that the shard depends on.
            work: Writes the shard, and returns its contents.
        """
        receipt = self._work / f"{number:06d}{_RECEIPT}"
        job = f"{job} {self.is_staged}"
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

    def publish(self, new_manifest: Manifest) -> None:
        """Put the finished dataset in place, in a single step."""
        publish_together([(self, new_manifest)])

    def _prepare(self, new_manifest: Manifest) -> None:
        """Make the last checks, and remove what earlier tries wrote and this dataset does not have."""
        if len(new_manifest.text()) > manifest.MAX_BYTES:
            limit = f"{manifest.MAX_BYTES >> 20} MiB"
            raise UserError(f"{self.folder}: its manifest would be over {limit}; use larger shards")
        old = Manifest.find(self.folder)
        if old and not self.overwrite and old.text() != new_manifest.text():
            raise _already_exists(self.folder)
        if self.is_staged:
            return
        strays = _written_in_place(self.folder, self.borrows_shards) - own_files(new_manifest)
        for name in strays.intersection(names_in(self.folder)):
            (self.folder / name).unlink()
        for name in own_files(new_manifest).intersection(names_in(self._work)):
            (self._work / name).unlink()


def publish_together(finished: Sequence[tuple[Output, Manifest]]) -> None:
    """Replace one dataset, or the splits of one, in a single step."""
    for output, new_manifest in finished:
        output._prepare(new_manifest)
    replacing.replace_together([(output.folder, new_manifest) for output, new_manifest in finished])
    for output, _ in finished:
        _clear(output._work)


@contextmanager
def open_output(
    folder: Location,
    overwrite: bool,
    borrows_shards: bool = False,
    may_share: bool = False,
    *,
    is_part: bool = False,
) -> Iterator[Output]:
    """Claim the folder of one dataset. The arguments are those of `open_outputs`."""
    with open_outputs(
        [folder], overwrite, borrows_shards=borrows_shards, may_share=may_share, is_part=is_part
    ) as (output,):
        yield output


@contextmanager
def open_outputs(
    folders: Sequence[Location],
    overwrite: bool,
    *,
    borrows_shards: bool = False,
    may_share: bool = False,
    is_part: bool = False,
) -> Iterator[list[Output]]:
    """Claim the folders of a dataset's splits, after settling whatever a killed command left in them.

    Args:
        folders: One folder, or several siblings.
        overwrite: Whether a dataset there may be replaced.
        borrows_shards: Whether only an index will be written.
        may_share: Whether the folders may hold other files. No file is ever removed but a dataset's own.
        is_part: Whether other commands make the other shards meanwhile. A part publishes nothing.
    """
    check = partial(_dataset_to_replace, borrows_shards=borrows_shards, may_share=may_share)
    left = [names for names in map(_unfinished_names, folders) if names is not None]
    # A first try that was killed after its commit has left a dataset. The same one may be written again.
    may_exist = overwrite or any(_FRESH in names for names in left)
    if not left:  # With nothing to settle, a refusal need not touch the folders.
        for folder in folders:
            check(folder, may_exist=may_exist)
    with ExitStack() as stack:
        for folder in folders:
            if isinstance(folder, Path):
                work = folder / UNFINISHED
                keeps = partial(_is_worth_keeping, work)
                stack.enter_context(sharing(work, folder) if is_part else holding(work, folder, keeps))
            if not is_part:
                replacing.recover(folder)
            elif Pending.find(folder):
                raise UserError(f"{folder}: is still being put in place; run the command without --part")
        if len(folders) > 1 and not is_part:
            replacing.remove_spent_markers(folders[0].parent)
        old_manifests = [check(folder, may_exist=may_exist) for folder in folders]
        outputs = []
        for folder, old in zip(folders, old_manifests, strict=True):
            _mark_begun(folder / UNFINISHED, borrows_shards=borrows_shards, is_fresh=old is None)
            is_staged = old is not None or isinstance(folder, Path)
            outputs.append(Output(folder, is_staged, borrows_shards, overwrite))
        yield outputs


def _unfinished_names(folder: Location) -> list[str] | None:
    """List a folder's work folder, or return None if it has none."""
    if isinstance(folder, Path) and folder.is_file():
        raise UserError(f"{folder}: already exists as a file; name a new folder")
    present = names_in(folder if isinstance(folder, Path) else folder.impatient())
    return names_in(folder / UNFINISHED) if UNFINISHED in present else None


def _dataset_to_replace(
    folder: Location, *, may_exist: bool, borrows_shards: bool, may_share: bool
) -> Manifest | None:
    """Refuse a folder that must not be written to, and return the manifest of any dataset in it."""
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
    return old


def _already_exists(folder: Location) -> UserError:
    return UserError(f"{folder}: already exists; name a new folder, or pass --overwrite")


def _written_in_place(folder: Location, borrows_shards: bool) -> set[str]:
    """Return the names that unfinished work may have put straight into an object store's folder."""
    left = [] if isinstance(folder, Path) else names_in(folder / UNFINISHED)
    names: set[str] = set(_DESCRIPTIONS) if _PACKING in left or _INDEXING in left else set()
    if _PACKING in left and not borrows_shards:
        names.update(f"shard-{name.removesuffix(_RECEIPT)}.tar" for name in left if name.endswith(_RECEIPT))
    return names


def _mark_begun(work: Location, *, borrows_shards: bool, is_fresh: bool) -> None:
    """Note that packing, or indexing, has begun. What the other of the two left is of no use, and goes."""
    if (_PACKING if borrows_shards else _INDEXING) in names_in(work):
        _clear(work)
    (work / (_INDEXING if borrows_shards else _PACKING)).write_bytes(b"")
    if is_fresh:
        (work / _FRESH).write_bytes(b"")


def _is_worth_keeping(work: Path) -> bool:
    """Tell whether a failed command's work folder holds finished shards or a commit, for the next try."""
    return (work / PENDING).exists() or any(work.glob(f"*{_RECEIPT}"))


def _clear(work: Location) -> None:
    """Empty a work folder, but for its lock. The `fresh` marker goes last, in case this is killed."""
    for name in sorted(names_in(work), key=lambda name: name == _FRESH):
        path = work / name
        if isinstance(path, Path) and path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif name != LOCK:
            path.unlink()
