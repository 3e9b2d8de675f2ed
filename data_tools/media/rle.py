"""Check, decode and encode COCO's run-length masks, which go down each column and start with zeros.

pycocotools is not used, because it fills a mask whose runs fall short with whatever is in memory.
"""

from typing import Any

import numpy as np

from data_tools.errors import BadSample
from data_tools.media.pictures import check_size

_MAX_DIGITS = 7


def runs_of(rle: dict[str, Any]) -> np.ndarray:
    """Return the lengths of an RLE's runs, or raise BadSample if they do not fill its `size` exactly.

    Its `counts` may be a list, or COCO's compressed text.
    """
    size = rle.get("size")
    counts = rle.get("counts")
    if (
        not isinstance(size, list)
        or len(size) != 2
        or not all(type(side) is int and side > 0 for side in size)
    ):
        raise BadSample("an RLE's 'size' must be its height and width")
    width, height = check_size((size[1], size[0]))
    if isinstance(counts, str):
        runs = _decompress(counts)
    elif isinstance(counts, list) and all(type(run) is int and abs(run) < 1 << 32 for run in counts):
        runs = np.array(counts, np.int64)
    else:
        raise BadSample("an RLE's 'counts' must be text or a list of integers")
    if (runs < 0).any() or runs.sum() != width * height:
        raise BadSample(f"an RLE's runs do not add up to its {width}×{height} pixels")
    return runs


def decode(rle: dict[str, Any]) -> np.ndarray:
    """Decode an RLE to a mask, bool [height, width]."""
    runs = runs_of(rle)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(rle["size"], order="F")


def encode(mask: np.ndarray) -> dict[str, Any]:
    """Encode a mask, bool [height, width], as an RLE whose `counts` are a list."""
    changes = np.flatnonzero(np.diff(mask.ravel(order="F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, mask.size]).tolist()}


def _decompress(text: str) -> np.ndarray:
    """Turn COCO's compressed text into run lengths.

    Each character holds five bits of a signed number, lowest first, and a bit that says if more follow.
    """
    digits = np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(digits & 0x20 == 0)
    lengths = np.diff(ends, prepend=-1)
    if not len(ends) or lengths.sum() != len(digits) or lengths.max() > _MAX_DIGITS or (digits >> 6).any():
        raise BadSample("an RLE's 'counts' is not in COCO's compressed form")
    starts = ends - lengths + 1
    shifts = 5 * (np.arange(len(digits)) - np.repeat(starts, lengths))
    runs = np.add.reduceat((digits & 0x1F) << shifts, starts) - ((digits[ends] >> 4) << 5 * lengths)
    # From the fourth on, a run is stored as its difference from the last but one.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
