"""Averaged weights: the moving average that a run kept, and the mean of several saved models."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from data_tools.errors import UserError
from data_tools.util.torch_files import Checker
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.checkpoint.zero.state import AVERAGE
from ds_train.tensors.stored import CHUNK, StoredTensor, is_extra_state


def moving_average(saved: SavedModel, checker: Checker) -> dict[str, StoredTensor]:
    """Open a checkpoint's state dict, with the average that `optim.ema` kept for each trained parameter."""
    if not saved.is_checkpoint:
        raise UserError(f"{saved.path}: holds only weights; --ema needs a run or one of its checkpoints")
    checkpoint = ZeroCheckpoint(saved.path, checker)
    averages = {
        checkpoint.weights[name]: state.moments[AVERAGE]
        for name, state in checkpoint.optimizer.items()
        if AVERAGE in state.moments
    }
    if not averages:
        raise UserError(
            f"{saved.path}: has no moving average, as it was trained without optim.ema. "
            "`ds-ckpt average` averages saved checkpoints instead."
        )
    return {name: averages.get(tensor, tensor) for name, tensor in checkpoint.weights.items()}


def mean_weights(models: Sequence[Mapping[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """Return the mean of state dicts with the same names and shapes. Nothing is read yet.

    Integers, such as counters, and a module's extra state have no mean, and are the last model's.
    """
    mean = cache(_mean)  # Tied weights stay one tensor.
    return {
        name: mean(*(model[name] for model in models)) if last.is_float and not is_extra_state(name) else last
        for name, last in models[-1].items()
    }


def _mean(*tensors: StoredTensor) -> StoredTensor:
    """Return the mean in fp32. It is summed in fp64, a chunk at a time, as it is read."""

    def stretches(start: int, stop: int) -> Iterator[np.ndarray]:
        for first in range(start, stop, CHUNK):
            last = min(first + CHUNK, stop)
            total = np.zeros(last - first, np.float64)
            for tensor in tensors:
                total += tensor.read(first, last)
            total /= len(tensors)
            yield total.astype(np.float32)

    return StoredTensor(tensors[0].shape, np.dtype(np.float32), stretches)
