"""The float types that NumPy lacks, kept as their bits. ml_dtypes has them, but takes seconds to import."""

import numpy as np

BFLOAT16 = np.dtype([("bfloat16", "<u2")])
# These are copied and compared, but never converted.
FLOAT8_E4M3, FLOAT8_E5M2 = np.dtype([("float8_e4m3fn", "u1")]), np.dtype([("float8_e5m2", "u1")])
PRECISIONS = {"fp32": np.dtype("float32"), "bf16": BFLOAT16, "fp16": np.dtype("float16")}
# Few enough for the temporaries to stay in the processor's cache.
_CACHED_VALUES = 1 << 14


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
    """`values` are flat. Rounds to the nearest value, and to the even one in a tie, as torch does."""
    if dtype != BFLOAT16:
        return widen(values).astype(dtype, copy=False)
    floats = widen(values).astype(np.float32, copy=False)
    halves = np.empty(len(floats), np.uint16)
    for start in range(0, len(floats), _CACHED_VALUES):
        bits = floats[start : start + _CACHED_VALUES].view(np.uint32)
        halves[start : start + _CACHED_VALUES] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    halves[np.isnan(floats)] = 0x7FC0
    return halves.view(BFLOAT16)
