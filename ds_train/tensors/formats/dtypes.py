"""What each file format calls each element type."""

import numpy as np
from numpy.typing import DTypeLike

from ds_train.tensors import floats

_SAFETENSORS: dict[str, DTypeLike] = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": floats.BFLOAT16,
    "F8_E4M3": floats.FLOAT8_E4M3,
    "F8_E5M2": floats.FLOAT8_E5M2,
    "C64": "complex64",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U64": "uint64",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
    "BOOL": "bool",
}
SAFETENSORS = {code: np.dtype(dtype) for code, dtype in _SAFETENSORS.items()}
BY_NAME = {floats.name_of(dtype): dtype for dtype in SAFETENSORS.values()}
# torch keeps the other types in untyped storages.
TORCH_STORAGES = {
    f"{kind}Storage": BY_NAME[name]
    for kind, name in {
        "Double": "float64",
        "Float": "float32",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "ComplexFloat": "complex64",
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "Bool": "bool",
    }.items()
}
