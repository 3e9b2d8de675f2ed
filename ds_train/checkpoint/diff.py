"""Compare two models tensor by tensor, whatever layouts they are stored in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.tensors.stored import CHUNK, StoredTensor, in_memory


@dataclass(frozen=True)
class Difference:
    """How one tensor differs between two models."""

    name: str
    # Why the values cannot be compared, if they cannot.
    mismatch: str | None = None
    # The largest difference, and the norm of the differences over that of the first tensor.
    largest: float = 0.0
    relative: float = 0.0

    def exceeds(self, tolerance: float) -> bool:
        """Whether the tensors cannot be compared, or any value differs by more than `tolerance`."""
        return bool(self.mismatch) or self.largest > tolerance


def tensors_of(saved: SavedModel, *, with_optimizer: bool) -> dict[str, StoredTensor]:
    """Return a model's weights, and if asked its optimizer state, named like `head.weight:exp_avg`."""
    if not with_optimizer:
        return saved.weights()
    checkpoint = ZeroCheckpoint(saved.path)
    tensors = dict(checkpoint.weights)
    for name, state in checkpoint.optimizer.items():
        tensors |= {f"{name}:{key}": moment for key, moment in state.moments.items()}
        tensors[f"{name}:step"] = in_memory(np.array(state.step))
    return tensors


def differences(
    first: Mapping[str, StoredTensor], second: Mapping[str, StoredTensor]
) -> Iterator[Difference]:
    """Yield a comparison for every name in either state dict, including those that are equal."""
    for name in {**first, **second}:
        if name not in first or name not in second:
            yield Difference(name, f"only in the {'first' if name in first else 'second'}")
        elif first[name].shape != second[name].shape:
            yield Difference(name, f"shapes {list(first[name].shape)} and {list(second[name].shape)}")
        else:
            yield _compare(name, first[name], second[name])


def _compare(name: str, first: StoredTensor, second: StoredTensor) -> Difference:
    """Compare two tensors of one shape, a chunk at a time. NaNs count as equal."""
    largest = squared_gap = squared_norm = 0.0
    for start in range(0, first.size, CHUNK):
        left = first.read(start, start + CHUNK)
        right = second.read(start, start + CHUNK)
        wide = np.result_type(left, right, np.float64)
        differs = (left != right) & ~(np.isnan(left) & np.isnan(right))
        gaps = np.abs(left[differs].astype(wide) - right[differs])
        if not np.isfinite(gaps).all():
            return Difference(name, "differs in values that are not finite")
        if left.dtype.kind in "iu":
            gaps = np.maximum(gaps, 1)  # Large integers can round to the same float.
        largest = max(largest, float(gaps.max(initial=0)))
        squared_gap += float(gaps @ gaps)
        squared_norm += float(np.square(np.abs(left[np.isfinite(left)].astype(wide))).sum())
    return Difference(name, None, largest, (squared_gap / (squared_norm or squared_gap or 1)) ** 0.5)
