"""Upload, download and delete one checkpoint in a store, so that it is there whole or not at all.

A store cannot rename a folder, so the header decides: it is written last and deleted first, and a folder
without one is no checkpoint. While files come or go, `.unfinished.json` lists them. Whatever a kill has left
can thus be deleted later, without touching a file that somebody else has put there.
"""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from data_tools.errors import UserError
from data_tools.storage.location import read_whole
from ds_train.checkpoint.header import ASSETS, HEADER, MAX_HEADER_BYTES, DamagedHeader, read_header
from ds_train.checkpoint.remote.files import RemotePath, download, in_parallel
from ds_train.checkpoint.zero.frozen import FROZEN_FOLDER
from ds_train.tensors import checksums
from ds_train.tensors.checksums import Checksum
from ds_train.util.byte_progress import byte_progress

UNFINISHED = ".unfinished.json"
# The files that may be the same in all of a run's checkpoints.
_SHARED_FOLDERS = (f"{FROZEN_FOLDER}/", f"{ASSETS}/")


class DamagedCopy(UserError):
    """A checkpoint's files are missing, or are not those that the header lists."""


@dataclass(frozen=True)
class RemoteCheckpoint:
    """A checkpoint or export in a store.

    Attributes:
        header_bytes: The file from which `header` was read.
    """

    folder: RemotePath
    header: dict[str, Any]
    header_bytes: bytes

    @classmethod
    def open(cls, folder: RemotePath, header_name: str = HEADER) -> "RemoteCheckpoint":
        """Read the header in this folder.

        Raises:
            FileNotFoundError: There is none, so the folder holds no whole checkpoint.
            DamagedHeader: It is not what was written.
        """
        return cls.with_header(folder, read_whole(folder / header_name, MAX_HEADER_BYTES))

    @classmethod
    def with_header(cls, folder: RemotePath, header_bytes: bytes) -> "RemoteCheckpoint":
        """Describe the checkpoint with this header, which need not be in the store yet."""
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, HEADER).write_bytes(header_bytes)
            try:
                header = read_header(Path(scratch))
            except UserError as error:
                raise type(error)(str(error).replace(scratch, str(folder))) from None
        for name in header.get("files", {}):
            if name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise DamagedHeader(f"{folder / HEADER}: damaged: it lists {name!r}, outside its folder")
        return cls(folder, header, header_bytes)

    @property
    def files(self) -> dict[str, Checksum]:
        """The checksum of each file but the header, by its path in the folder."""
        return self.header.get("files", {})

    def download(self, target: Path, on_progress: Callable[[], None] = lambda: None) -> None:
        """Download the files into a new folder, and check every byte.

        Raises:
            DamagedCopy: It names each file that is missing or damaged in the store.
            FileNotFoundError: The checkpoint's run has pruned it meanwhile.
        """
        self._raise_problems(self._size_problems())
        sizes = {name: checksum["bytes"] for name, checksum in self.files.items()}
        download(self.folder, sizes, target, on_progress)

        def check(name: str) -> str | None:
            problem = checksums.problem(target / name, self.files[name])
            on_progress()
            return problem and problem.replace(str(target / name), str(self.folder / name))

        with byte_progress(f"checking {self.folder}", sum(sizes.values())):
            self._raise_problems(in_parallel(check, self.files))
        (target / ASSETS).mkdir(exist_ok=True)  # A store keeps no empty folder.
        (target / HEADER).write_bytes(self.header_bytes)

    def upload(self, local: Path, previous: "RemoteCheckpoint | None") -> None:
        """Put the checkpoint in the folder `local` into the store, unless it is there already.

        Args:
            previous: Another of the run's checkpoints in the store. The store itself copies its frozen
                weights and assets, as far as they are the same.
        """

        def put(name: str) -> None:
            if previous and self._copy_if_shared(name, previous):
                return
            problem = checksums.problem(local / name, self.files[name])
            if problem:  # Sound checkpoints in the store would be pruned in favour of this one.
                raise DamagedCopy(problem)
            (self.folder / name).put(local / name)

        self.write(put)

    def write(self, put: Callable[[str], None]) -> None:
        """Call `put` with the name of each file, and write the header once all are in the store."""
        with suppress(FileNotFoundError, DamagedHeader):
            stored = RemoteCheckpoint.open(self.folder)
            if stored.files == self.files and not any(self._size_problems()):
                if stored.header_bytes != self.header_bytes:  # An evaluation has changed its state.
                    (self.folder / HEADER).write_whole(self.header_bytes)
                return
            stored.delete()
        delete_unfinished(self.folder)
        (self.folder / HEADER).delete()  # A damaged one.
        (self.folder / UNFINISHED).write_whole(self.header_bytes)
        in_parallel(put, self.files)
        self._raise_problems(self._size_problems(), is_listed=False)
        (self.folder / HEADER).write_whole(self.header_bytes)
        (self.folder / UNFINISHED).delete()

    def delete(self) -> None:
        """Delete the header, and then the files that it lists."""
        (self.folder / UNFINISHED).write_whole(self.header_bytes)
        (self.folder / HEADER).delete()
        delete_unfinished(self.folder)

    def _copy_if_shared(self, name: str, previous: "RemoteCheckpoint") -> bool:
        """Have the store copy a file that another checkpoint has too, and return whether it did."""
        if not name.startswith(_SHARED_FOLDERS) or previous.files.get(name) != self.files[name]:
            return False
        return (self.folder / name).try_copy(previous.folder / name) and not self._size_problem(name)

    def _size_problems(self) -> list[str | None]:
        return in_parallel(self._size_problem, self.files, threads=16)

    def _size_problem(self, name: str) -> str | None:
        """Return a message if a file in the store is missing or has the wrong size, and otherwise None."""
        file = self.folder / name
        expected = self.files[name]["bytes"]
        try:
            size = file.size()
        except FileNotFoundError:
            return f"{file}: missing"
        return None if size == expected else f"{file}: damaged: {size:,} bytes of {expected:,}"

    def _raise_problems(self, problems: list[str | None], *, is_listed: bool = True) -> None:
        """Raise DamagedCopy if there are any. `is_listed` says whether the header should be in the store."""
        if not any(problems):
            return
        if is_listed:
            (self.folder / HEADER).size()  # Raises FileNotFoundError if they were pruned, and not damaged.
        raise DamagedCopy("\n".join(filter(None, problems)))


def delete_unfinished(folder: RemotePath) -> None:
    """Delete what a killed upload or deletion has left in a folder that has no header."""
    files: dict[str, Checksum] = {}
    with suppress(FileNotFoundError, DamagedHeader):
        files = RemoteCheckpoint.open(folder, UNFINISHED).files
        in_parallel(lambda name: (folder / name).delete(), files, threads=16)
        folder.abort_uploads()
    subfolders = {str(parent) for name in files for parent in PurePosixPath(name).parents}
    for name in sorted(subfolders - {"."}, reverse=True):
        (folder / name).delete_if_empty()
    for file in ((folder / HEADER).scratch, (folder / UNFINISHED).scratch, folder / UNFINISHED):
        file.delete()
    folder.delete_if_empty()
