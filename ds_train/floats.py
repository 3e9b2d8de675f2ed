"""The float types that NumPy lacks, kept as their bits. ml_dtypes has them, but takes seconds to import."""

import numpy as np

BFLOAT16 = np.dtype([("bfloat16", "<u2")])
# These are copied and compared, but never converted.
FLOAT8_E4M3, FLOAT8_E5M2 = np.dtype([("float8_e4m3fn", "u1")]), np.dtype([("float8_e5m2", "u1")])
PRECISIONS = {"fp32": np.dtype("float32"), "bf16": BFLOAT16, "fp16": np.dtype("float16")}


def name_of(dtype: np.dtype) -> str:
    """As torch calls it."""
    return dtype.names[0] if dtype.names else dtype.name


def widen(values: np.ndarray) -> np.ndarray:
    """As a type that NumPy computes with: 16-bit floats as float32, and 8-bit ones as their bits."""
    if values.dtype == BFLOAT16:
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if values.dtype == np.float16:
        return values.astype(np.float32)
    return values.view(np.uint8) if values.dtype.names else values


def convert(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds to the nearest value, and to the even one in a tie, as torch does."""
    if dtype != BFLOAT16:
        return widen(values).astype(dtype, copy=False)
    floats = widen(values).astype(np.float32, copy=False)
    bits = floats.view(np.uint32)
    rounded = (bits >> 16) & 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    rounded[np.isnan(floats)] = 0x7FC0
    return rounded.astype(np.uint16).view(BFLOAT16)
