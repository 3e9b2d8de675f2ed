"""The offset index: two memory-mapped NumPy tables.

A row is one training sample: a run of entries in the member table, and which of the record's annotations
it uses. Several rows may share members, so twenty captions store their video once.
"""

import hashlib
import shutil
import tempfile
from pathlib import Path
from typing import IO

import numpy as np

from data_tools.errors import UserError
from data_tools.manifest import StoredFile

ROWS, MEMBERS = "index-rows.npy", "index-members.npy"
ROW = np.dtype([("first", "<u8"), ("count", "<u4"), ("annotation", "<i4")])
MEMBER = np.dtype([("shard", "<u4"), ("name", "<u4"), ("offset", "<u8"), ("size", "<u4")])
NO_ANNOTATION = -1


def open_table(path: Path, dtype: np.dtype) -> np.ndarray:
    try:
        table = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path}: damaged index ({error}); copy or pack the dataset again") from None
    if table.dtype != dtype:
        raise UserError(f"{path}: not a ds-shard index")
    return np.asarray(table)  # A plain view indexes several times faster than np.memmap.


class IndexWriter:
    """Collects each shard's tables on disk, so memory does not grow with the dataset."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: dict[str, int] = {}
        self._members = self._spool()
        self._rows: dict[str, IO[bytes]] = {}

    def _spool(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self.folder)

    def add(self, shard: int, names: list[str], members: np.ndarray, rows: dict[str, np.ndarray]) -> None:
        """Append one shard's tables, which number their names and members from zero."""
        positions = np.array([self.names.setdefault(name, len(self.names)) for name in names])
        members["shard"], members["name"] = shard, positions[members["name"]]
        for group, table in rows.items():
            table["first"] += self._members.tell() // MEMBER.itemsize
            if group not in self._rows:
                self._rows[group] = self._spool()
            self._rows[group].write(table.tobytes())
        self._members.write(members.tobytes())

    @property
    def groups(self) -> dict[str, int]:
        return {group: self._rows[group].tell() // ROW.itemsize for group in sorted(self._rows)}

    def finish(self) -> list[StoredFile]:
        rows = [self._rows[group] for group in self.groups]
        return [self._save(ROWS, ROW, rows), self._save(MEMBERS, MEMBER, [self._members])]

    def _save(self, name: str, dtype: np.dtype, parts: list[IO[bytes]]) -> StoredFile:
        length = sum(part.tell() for part in parts) // dtype.itemsize
        with (self.folder / name).open("w+b") as file:
            header = {"descr": dtype.descr, "fortran_order": False, "shape": (length,)}
            np.lib.format.write_array_header_1_0(file, header)
            for part in parts:
                with part:
                    part.seek(0)
                    shutil.copyfileobj(part, file)
            size = file.tell()
            file.seek(0)
            return StoredFile(name, size, hashlib.file_digest(file, "sha256").hexdigest())
