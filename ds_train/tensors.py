"""A tensor that stays on disk until it is read. Needs no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    # The flattened values from `start` up to `stop`. 16-bit floats come back as float32.
    read: Callable[[int, int], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> np.ndarray:
        return self.read(0, self.size).reshape(self.shape)

    def part(self, start: int, size: int) -> "StoredTensor":
        """A flat stretch of this tensor."""
        return StoredTensor((size,), lambda first, last: self.read(start + first, start + last))

    def reshape(self, *shape: int) -> "StoredTensor":
        return StoredTensor(shape, self.read)


def concatenate(pieces: Sequence[StoredTensor], shape: tuple[int, ...]) -> StoredTensor:
    """Flat pieces end to end. Values beyond `shape` are padding, and are never read."""
    if sum(piece.size for piece in pieces) < math.prod(shape):
        raise ValueError(f"the stored pieces are too short for shape {shape}")

    def read(start: int, stop: int) -> np.ndarray:
        parts, offset = [], 0
        for piece in pieces:
            first, last = max(start - offset, 0), min(stop - offset, piece.size)
            if first < last:
                parts.append(piece.read(first, last))
            offset += piece.size
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, np.float32)])

    return StoredTensor(shape, read)
