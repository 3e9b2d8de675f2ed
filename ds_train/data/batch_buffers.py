"""Pass batches from loader workers to their rank through memory that is used again and again.

DataLoader allocates new shared memory for every tensor. The system must clear and map each page of it, which
takes a quarter of the time that loading a clip does, and it fails where `/dev/shm` is small, as in Docker.
"""

import io
import os
import pickle
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class BatchBuffers:
    """Files in memory, which forked workers inherit. Each holds the tensors of one batch at a time.

    Args:
        count: The number of files. It must exceed the number of batches that are under way at once.
        pinned: Whether the rank reads the tensors straight into pinned memory, for a GPU.
    """

    def __init__(self, count: int, *, pinned: bool = False) -> None:
        self._pinned = pinned
        self._descriptors = [os.memfd_create("batch") for _ in range(count)]
        for descriptor in self._descriptors:
            weakref.finalize(self, os.close, descriptor)

    def post(self, number: int, batch: Any) -> "Posted":
        """Write the tensors of the batch with this number, and return what the worker should send."""
        pickled = io.BytesIO()
        descriptor = self._descriptors[number % len(self._descriptors)]
        _Pickler(pickled, descriptor, pinned=self._pinned).dump(batch)
        return Posted(pickled.getvalue())


@dataclass(frozen=True)
class Posted:
    """A batch whose tensors are in a buffer. Unpickled in the rank, it is that batch again."""

    pickled: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


@dataclass(frozen=True)
class _Stretch:
    """Where a storage's bytes are in a buffer. Unpickled, it is a copy of that storage."""

    descriptor: int
    start: int
    size: int
    pinned: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_storage, (self.descriptor, self.start, self.size, self.pinned)


class _Pickler(pickle.Pickler):
    """Writes the storages of ordinary tensors to a buffer, so views and strides arrive as they were."""

    def __init__(self, file: io.BytesIO, descriptor: int, *, pinned: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._descriptor = descriptor
        self._pinned = pinned
        self._written: dict[tuple[int, int], _Stretch] = {}
        self._end = 0

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or not _is_ordinary(value):
            return NotImplemented
        stretch = self._write(value.untyped_storage())
        return _view, (stretch, value.dtype, value.storage_offset(), tuple(value.shape), value.stride())

    def _write(self, storage: torch.UntypedStorage) -> _Stretch:
        """Append a storage to the buffer, unless another view has brought it there already."""
        key = (storage.data_ptr(), storage.nbytes())
        if key not in self._written:
            self._written[key] = _Stretch(self._descriptor, self._end, storage.nbytes(), self._pinned)
            left = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data
            while left:
                count = os.pwrite(self._descriptor, left, self._end)
                self._end += count
                left = left[count:]
        return self._written[key]


def _is_ordinary(tensor: Tensor) -> bool:
    """Return whether a tensor is no more than a view of a storage on the CPU."""
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special and not is_lazy


def _read_storage(descriptor: int, start: int, size: int, pinned: bool) -> torch.UntypedStorage:
    content = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    left = content.numpy().data
    while left:  # One call reads at most 2 GiB.
        count = os.preadv(descriptor, [left], start + size - len(left))
        if not count:
            raise EOFError("a loader worker's batch is cut short")
        left = left[count:]
    return content.untyped_storage()


def _view(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, stride)
