"""Open a file that `torch.save` wrote, with tensors that stay on disk until they are read."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from data_tools.util.torch_files import Checker, TorchArchive, at_once
from ds_train.tensors.stored import StoredTensor


class TorchFile(TorchArchive):
    """A PyTorch file whose `content` has a `StoredTensor` for each tensor."""

    def __init__(self, path: Path, checker: Checker = at_once) -> None:
        super().__init__(path, _stored_tensor, checker)


def _stored_tensor(shape: tuple[int, ...], dtype: np.dtype, read: Callable[[], np.ndarray]) -> StoredTensor:
    """Make a stored tensor from a function that maps all of it."""

    def stretches(start: int, stop: int) -> Iterator[np.ndarray]:
        array = read()
        # Reshaping a strided view would copy all of it.
        yield array.reshape(-1)[start:stop] if array.flags.c_contiguous else array.flat[start:stop]

    return StoredTensor(shape, dtype, stretches)
