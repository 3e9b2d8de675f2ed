"""Open a file written by `torch.save`, memory-mapped, without torch and without running its pickle."""

import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from data_tools import pickles
from data_tools.errors import UserError
from ds_train.tensors import StoredTensor

_STORAGES = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "BFloat16": "<u2",
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C


def widen(values: np.ndarray) -> np.ndarray:
    """16-bit floats as float32. NumPy has no bfloat16, so those arrive as their bits, in uint16."""
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def load_torch_file(path: Path) -> Any:
    """The saved object, with each tensor as a StoredTensor and each unknown class as `pickles.Inert`."""
    with path.open("rb") as file:
        try:
            reader = _Reader(path)
            return reader.read_zip(file) if file.peek(2)[:2] == b"PK" else reader.read_old_format(file)
        except (zipfile.BadZipFile, LookupError, ValueError, TypeError, struct.error) as error:
            raise UserError(f"{path}: damaged, or not a PyTorch file ({error})") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapped = np.memmap(path, mode="r").data
        self._dtypes: dict[str, np.dtype] = {}
        self._storages: dict[str, memoryview] = {}

    def read_zip(self, file: IO[bytes]) -> Any:
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            content = self._unpickle(io.BytesIO(archive.read(f"{folder}/data.pkl")))
            for key in self._dtypes:
                entry = archive.getinfo(f"{folder}/data/{key}")
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("its tensors are compressed")
                # The local header's variable fields need not match the directory's.
                extra = sum(struct.unpack_from("<HH", self._mapped, entry.header_offset + 26))
                self._map(key, entry.header_offset + 30 + extra, entry.file_size)
        return content

    def read_old_format(self, file: IO[bytes]) -> Any:
        """PyTorch's format until 1.6, which many published weights use: five pickles, then the storages."""
        if self._mapped[:1] != pickle.PROTO or self._unpickle(file) != _OLD_FORMAT_MAGIC:
            raise ValueError("it does not start like one")
        _protocol, _system, content, keys = (self._unpickle(file) for _ in range(4))
        start = file.tell()
        for key in keys:
            size = struct.unpack_from("<Q", self._mapped, start)[0] * self._dtypes[key].itemsize
            self._map(key, start + 8, size)
            start += 8 + size
        return content

    def _map(self, key: str, start: int, size: int) -> None:
        if start + size > len(self._mapped):
            raise ValueError("it is cut short")
        self._storages[key] = self._mapped[start : start + size]

    def _unpickle(self, file: IO[bytes]) -> Any:
        known: dict[str, Callable[..., Any] | str] = {
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
            "torch.Size": tuple,
            **{f"torch.{kind}Storage": dtype for kind, dtype in _STORAGES.items()},
        }
        return pickles.load(file, self.path, known, self._storage)

    def _storage(self, reference: tuple[Any, ...]) -> str:
        _, dtype, key, *_ = reference
        if dtype not in _STORAGES.values():
            raise UserError(f"{self.path}: holds a tensor of an unsupported type")
        self._dtypes[key] = np.dtype(dtype)
        return key

    def _tensor(self, key: str, offset: int, shape: Any, strides: Any, *_: Any) -> StoredTensor:
        dtype = self._dtypes[key]

        def read(start: int, stop: int) -> np.ndarray:
            steps = [stride * dtype.itemsize for stride in strides]
            try:
                array = np.ndarray(shape, dtype, self._storages[key], offset * dtype.itemsize, steps)
            except (KeyError, TypeError, ValueError):
                raise UserError(f"{self.path}: damaged: a tensor lies outside its storage") from None
            return widen(array.reshape(-1)[start:stop])

        return StoredTensor(tuple(shape), read)
