"""The element types of tensors as NumPy dtypes, by the names that PyTorch and its files give them."""

from typing import Any

import numpy as np

# NumPy lacks these three, so they are kept as their bits. 8-bit floats are never converted.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
FLOAT8_E4M3 = np.dtype([("float8_e4m3fn", "u1")])
FLOAT8_E5M2 = np.dtype([("float8_e5m2", "u1")])

# The storage class of each type. PyTorch keeps the other types in untyped storages.
TORCH_STORAGES: dict[str, np.dtype] = {
    "DoubleStorage": np.dtype("float64"),
    "FloatStorage": np.dtype("float32"),
    "HalfStorage": np.dtype("float16"),
    "BFloat16Storage": BFLOAT16,
    "ComplexFloatStorage": np.dtype("complex64"),
    "LongStorage": np.dtype("int64"),
    "IntStorage": np.dtype("int32"),
    "ShortStorage": np.dtype("int16"),
    "CharStorage": np.dtype("int8"),
    "ByteStorage": np.dtype("uint8"),
    "BoolStorage": np.dtype("bool"),
}


def name_of(dtype: np.dtype) -> str:
    """Return PyTorch's name for a dtype, such as "bfloat16"."""
    return dtype.names[0] if dtype.names else dtype.name


_ALL: list[Any] = [*TORCH_STORAGES.values(), FLOAT8_E4M3, FLOAT8_E5M2, "uint64", "uint32", "uint16"]
# Every supported type, by PyTorch's name for it.
BY_NAME = {name_of(dtype): dtype for dtype in map(np.dtype, _ALL)}
