"""Open a file written by `torch.save`, memory-mapped, without torch and without running its pickle."""

import io
import struct
import zipfile
from pathlib import Path
from typing import Any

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


def widen(values: np.ndarray) -> np.ndarray:
    """16-bit floats as float32. NumPy has no bfloat16, so those arrive as their bits, in uint16."""
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def load_torch_file(path: Path) -> Any:
    """The saved object, with each tensor as a StoredTensor and each unknown class as `pickles.Inert`."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next((name for name in archive.namelist() if name.endswith("/data.pkl")), "data.pkl")
            pickled = archive.read(name)
            entries = {entry.filename: entry for entry in archive.infolist()}
    except (zipfile.BadZipFile, KeyError) as error:
        raise UserError(f"{path}: damaged, or not a PyTorch file ({error})") from None
    mapped = np.memmap(path, mode="r")

    def storage(reference: tuple[Any, ...]) -> tuple[np.dtype, memoryview]:
        _, dtype, key, *_ = reference
        entry = entries[f"{name.removesuffix('data.pkl')}data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED or dtype not in _STORAGES.values():
            raise UserError(f"{path}: tensor data {key} is compressed, or of an unknown type")
        # The local header's variable fields need not match the directory's.
        start = (
            entry.header_offset + 30 + sum(struct.unpack_from("<HH", mapped.data, entry.header_offset + 26))
        )
        return np.dtype(dtype), mapped.data[start : start + entry.file_size]

    def tensor(
        data: tuple[np.dtype, memoryview], offset: int, shape: Any, strides: Any, *_: Any
    ) -> StoredTensor:
        dtype, buffer = data
        array = np.ndarray(
            shape, dtype, buffer, offset * dtype.itemsize, [step * dtype.itemsize for step in strides]
        )
        return StoredTensor(tuple(shape), lambda start, stop: widen(array.reshape(-1)[start:stop]))

    known = {
        "torch._utils._rebuild_tensor_v2": tensor,
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
        "torch.Size": tuple,
        **{f"torch.{kind}Storage": dtype for kind, dtype in _STORAGES.items()},
    }
    return pickles.load(io.BytesIO(pickled), path, known, storage)
