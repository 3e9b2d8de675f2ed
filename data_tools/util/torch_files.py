"""Open a file written by `torch.save`, memory-mapped, without torch and without running its pickle."""

import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from data_tools.errors import UserError
from data_tools.util import pickles
from data_tools.util.tensor_types import BY_NAME, TORCH_STORAGES

# Is given each comparison with a checksum, and decides when to run it, if at all.
Checker = Callable[[Callable[[], None]], object]
# Makes the object that stands for a tensor, from its shape, its dtype and a function that reads it.
TensorMaker = Callable[[tuple[int, ...], np.dtype, Callable[[], np.ndarray]], Any]

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_SIGNS_OF_DAMAGE = (zipfile.BadZipFile, LookupError, ValueError, TypeError, struct.error, RuntimeError)


def at_once(check: Callable[[], None]) -> None:
    """Run a check now. This is the default `Checker`."""
    check()


class Size(tuple[int, ...]):
    """A `torch.Size`."""


@dataclass(eq=False)
class _Storage:
    """The bytes that one or more tensors are views of."""

    # None for a type that is not supported, such as a quantised one.
    dtype: np.dtype | None
    data: memoryview | bytes = b""
    # The checksum that is still to be compared, if any.
    crc: int = 0


class TorchArchive:
    """A memory-mapped file that `torch.save` wrote.

    Args:
        path: The file, in the ZIP format or the one before PyTorch 1.6.
        make_tensor: Makes the object that stands for each tensor. Tied tensors become one object.
        checker: Is asked to compare each storage with its checksum, when that storage is first read.

    Attributes:
        content: The saved object, with `pickles.Inert` in place of any class that is not known.
    """

    def __init__(self, path: Path, make_tensor: TensorMaker, checker: Checker = at_once) -> None:
        self.path = path
        self._make_tensor = make_tensor
        self._checker = checker
        self._storages: dict[str, _Storage] = {}
        self._tensors: dict[tuple[Any, ...], Any] = {}
        with path.open("rb") as file:
            try:
                self._mapped = np.memmap(path, mode="r").data
                is_zip = self._mapped[:2] == b"PK"
                self.content: Any = self._read_zip(file) if is_zip else self._read_old_format(file)
            except _SIGNS_OF_DAMAGE as error:
                raise UserError(f"{path}: damaged, or not a PyTorch file ({error})") from None

    def verify(self) -> None:
        """Compare every storage with its checksum, and raise UserError if one differs."""
        for storage in self._storages.values():
            self._check(storage, at_once)

    def _check(self, storage: _Storage, checker: Checker) -> None:
        """Have a storage compared with its checksum, unless that has been asked for before."""
        expected = storage.crc
        storage.crc = 0

        def compare() -> None:
            if crc32(storage.data) != expected:
                raise UserError(f"{self.path}: damaged: it does not match its checksums")

        if expected:
            checker(compare)

    def _read_zip(self, file: IO[bytes]) -> Any:
        """Unpickle the archive's `data.pkl`, and map the storages that it refers to."""
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            pickled = self._map_entry(archive.getinfo(f"{folder}/data.pkl"), _Storage(None))
            self._check(pickled, at_once)
            content = self._unpickle(io.BytesIO(pickled.data))
            for key, storage in self._storages.items():
                self._map_entry(archive.getinfo(f"{folder}/data/{key}"), storage)
        return content

    def _map_entry(self, entry: zipfile.ZipInfo, storage: _Storage) -> _Storage:
        """Point `storage` at the bytes of an archive entry, and return it."""
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        # The local header's variable fields need not match the directory's.
        extra = sum(struct.unpack_from("<HH", self._mapped, entry.header_offset + 26))
        storage.data = self._slice(entry.header_offset + 30 + extra, entry.file_size)
        storage.crc = entry.CRC  # torch writes 0 if told to skip checksums.
        return storage

    def _read_old_format(self, file: IO[bytes]) -> Any:
        """Read the format before PyTorch 1.6: five pickles, then the storages.

        Many published weights are still in this format.
        """
        if self._mapped[:1] != pickle.PROTO or self._unpickle(file) != _OLD_FORMAT_MAGIC:
            raise ValueError("it does not start like one")
        _protocol, _system, content, keys = (self._unpickle(file) for _ in range(4))
        start = file.tell()
        for storage in (self._storages[key] for key in keys):
            if storage.dtype is None:
                raise UserError(f"{self.path}: holds a tensor of an unsupported type")
            size = struct.unpack_from("<Q", self._mapped, start)[0] * storage.dtype.itemsize
            storage.data = self._slice(start + 8, size)
            start += 8 + size
        return content

    def _slice(self, start: int, size: int) -> memoryview:
        if not 0 <= start <= len(self._mapped) - size:
            raise ValueError("it is cut short")
        return self._mapped[start : start + size]

    def _unpickle(self, file: IO[bytes]) -> Any:
        """Load one pickle, with our own functions in place of those with which torch rebuilds tensors."""

        def untyped(storage: _Storage, *view: Any) -> Any:
            return self._tensor(storage, BY_NAME.get(view[5].origin[1]), *view)

        known: dict[str, Any] = {
            "torch._utils._rebuild_tensor_v2": lambda storage, *view: self._tensor(
                storage, storage.dtype, *view
            ),
            "torch._utils._rebuild_tensor_v3": untyped,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _class, arguments, _: rebuild(*arguments),
            "torch.Size": Size,
        }
        return pickles.load(file, self.path, known, self._storage)

    def _storage(self, reference: tuple[Any, ...]) -> _Storage | pickles.Inert:
        """Return the storage that a pickle refers to. Its bytes are mapped once the pickle is loaded."""
        if reference[0] != "storage":
            return pickles.Inert(reference)
        _, storage_class, key, *_ = reference
        name = storage_class.origin[1].replace("Untyped", "Byte")
        return self._storages.setdefault(key, _Storage(TORCH_STORAGES.get(name)))

    def _tensor(
        self, storage: _Storage, dtype: np.dtype | None, offset: int, shape: Any, strides: Any, *_: Any
    ) -> Any:
        """Return the object for a view of a storage, which is the same one for equal views."""
        if dtype is None:
            return pickles.Inert()

        def read() -> np.ndarray:
            self._check(storage, self._checker)
            byte_strides = [stride * dtype.itemsize for stride in strides]
            try:
                return np.ndarray(shape, dtype, storage.data, offset * dtype.itemsize, byte_strides)
            except (TypeError, ValueError):
                raise UserError(f"{self.path}: damaged: a tensor lies outside its storage") from None

        view = (storage, dtype, offset, tuple(shape), tuple(strides))
        return self._tensors.setdefault(view, self._make_tensor(tuple(shape), dtype, read))
