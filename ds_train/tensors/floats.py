"""Convert between float types, including bfloat16, which NumPy lacks.

ml_dtypes has bfloat16, but importing it takes 0.9 s, which every `ds-ckpt` command would have to wait for.
"""

import numpy as np

from data_tools.util.tensor_types import BFLOAT16

PRECISIONS = {"fp32": np.dtype("float32"), "bf16": BFLOAT16, "fp16": np.dtype("float16")}
# Few enough for the temporaries to stay in the processor's cache.
_CACHED_VALUES = 1 << 14
_BFLOAT16_NAN = 0x7FC0


def widen(values: np.ndarray) -> np.ndarray:
    """Return values in a type that NumPy computes with: 16-bit floats as float32, 8-bit ones as bits."""
    if values.dtype == BFLOAT16:
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if values.dtype == np.float16:
        return values.astype(np.float32)
    return values.view(np.uint8) if values.dtype.names else values


def convert(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert a flat array to `dtype`, rounding to the nearest value and ties to even, as torch does."""
    if dtype != BFLOAT16:
        return widen(values).astype(dtype, copy=False)
    floats = widen(values).astype(np.float32, copy=False)
    halves = np.empty(len(floats), np.uint16)
    for start in range(0, len(floats), _CACHED_VALUES):
        bits = floats[start : start + _CACHED_VALUES].view(np.uint32)
        # A bfloat16 is the upper half of a float32. Adding its last bit sends a tie to the even side.
        halves[start : start + _CACHED_VALUES] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    halves[np.isnan(floats)] = _BFLOAT16_NAN
    return halves.view(BFLOAT16)
