"""Open a file written by `torch.save`, memory-mapped, without torch and without running its pickle."""

import io
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from data_tools.errors import UserError
from data_tools.util import pickles
from ds_train.tensors.formats import dtypes
from ds_train.tensors.formats.checks import Checker, at_once
from ds_train.tensors.stored import StoredTensor

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C


class Size(tuple[int, ...]):
    """A `torch.Size`."""


@dataclass(eq=False)
class _Storage:
    # None for a type that is not supported, such as a quantised one.
    dtype: np.dtype | None
    data: memoryview | bytes = b""
    # The checksum that is still to be compared, if any.
    crc: int = 0


class TorchFile:
    """`content` is the saved object, with tensors as StoredTensors and unknown classes as `pickles.Inert`.

    `checker` is asked to compare a storage with the archive's checksum when it is first read.
    """

    def __init__(self, path: Path, checker: Checker = at_once) -> None:
        self.path, self._checker = path, checker
        self._storages: dict[str, _Storage] = {}
        self._tensors: dict[tuple[Any, ...], StoredTensor] = {}
        with path.open("rb") as file:
            try:
                self._mapped = np.memmap(path, mode="r").data
                is_zip = file.peek(2)[:2] == b"PK"
                self.content: Any = self._read_zip(file) if is_zip else self._read_old_format(file)
            except (
                zipfile.BadZipFile,
                LookupError,
                ValueError,
                TypeError,
                struct.error,
                RuntimeError,
            ) as error:
                raise UserError(f"{path}: damaged, or not a PyTorch file ({error})") from None

    def verify(self) -> None:
        for storage in self._storages.values():
            self._check(storage, at_once)

    def _check(self, storage: _Storage, checker: Checker) -> None:
        expected, storage.crc = storage.crc, 0

        def compare() -> None:
            if crc32(storage.data) != expected:
                raise UserError(f"{self.path}: damaged: it does not match its checksums")

        if expected:
            checker(compare)

    def _read_zip(self, file: IO[bytes]) -> Any:
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            pickled = self._record(archive.getinfo(f"{folder}/data.pkl"), _Storage(None))
            self._check(pickled, at_once)
            content = self._unpickle(io.BytesIO(pickled.data))
            for key, storage in self._storages.items():
                self._record(archive.getinfo(f"{folder}/data/{key}"), storage)
        return content

    def _record(self, entry: zipfile.ZipInfo, storage: _Storage) -> _Storage:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        # The local header's variable fields need not match the directory's.
        extra = sum(struct.unpack_from("<HH", self._mapped, entry.header_offset + 26))
        storage.data = self._slice(entry.header_offset + 30 + extra, entry.file_size)
        storage.crc = entry.CRC  # torch writes 0 if told to skip checksums.
        return storage

    def _read_old_format(self, file: IO[bytes]) -> Any:
        """PyTorch's format until 1.6, which many published weights use: five pickles, then the storages."""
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
        def typed(storage: _Storage, *view: Any) -> Any:
            return self._tensor(storage, storage.dtype, *view)

        def untyped(storage: _Storage, *view: Any) -> Any:
            return self._tensor(storage, dtypes.BY_NAME.get(view[5].origin[1]), *view)

        def subclassed(rebuild: Callable[..., Any], _class: Any, arguments: Any, _state: Any) -> Any:
            return rebuild(*arguments)

        known: dict[str, Any] = {
            "torch._utils._rebuild_tensor_v2": typed,
            "torch._utils._rebuild_tensor_v3": untyped,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": subclassed,
            "torch.Size": Size,
        }
        return pickles.load(file, self.path, known, self._storage)

    def _storage(self, reference: tuple[Any, ...]) -> _Storage | pickles.Inert:
        if reference[0] != "storage":
            return pickles.Inert(reference)
        _, kind, key, *_ = reference
        name = "ByteStorage" if kind.origin[1] == "UntypedStorage" else kind.origin[1]
        return self._storages.setdefault(key, _Storage(dtypes.TORCH_STORAGES.get(name)))

    def _tensor(
        self, storage: _Storage, dtype: np.dtype | None, offset: int, shape: Any, strides: Any, *_: Any
    ) -> StoredTensor | pickles.Inert:
        if dtype is None:
            return pickles.Inert()

        def stretches(start: int, stop: int) -> Iterator[np.ndarray]:
            self._check(storage, self._checker)
            steps = [stride * dtype.itemsize for stride in strides]
            try:
                array = np.ndarray(shape, dtype, storage.data, offset * dtype.itemsize, steps)
            except (TypeError, ValueError):
                raise UserError(f"{self.path}: damaged: a tensor lies outside its storage") from None
            yield array.reshape(-1)[start:stop] if array.flags.c_contiguous else array.flat[start:stop]

        tensor = StoredTensor(tuple(shape), dtype, stretches)
        view = (storage, dtype, offset, tuple(shape), tuple(strides))
        return self._tensors.setdefault(view, tensor)
