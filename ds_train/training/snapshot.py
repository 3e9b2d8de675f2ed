"""Copy what is to be saved into host memory, so that training can go on while it is written."""

import io
import pickle
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Content = TypeVar("Content")


class Snapshots:
    """Takes snapshots, reusing their memory: touching or pinning new pages costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def take(self, content: Content) -> Content:
        """Return a deep copy on the host, in which views and ties still share their storage.

        The next snapshot overwrites it.
        """
        tensors: list[Tensor] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, Tensor):
                    return None
                tensors.append(value)
                return len(tensors) - 1

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, position: int) -> Tensor:
                return copies[position]

        pickled = io.BytesIO()
        Pickler(pickled).dump(content)
        copies = self._copy(tensors)
        return Unpickler(io.BytesIO(pickled.getvalue())).load()

    def _copy(self, tensors: list[Tensor]) -> list[Tensor]:
        """Copy each distinct storage once, and return tensors that view the copies."""
        storages = [tensor.untyped_storage() for tensor in tensors]
        spare = self._buffers[::-1]
        buffers: dict[int, Tensor] = {}
        for storage in storages:
            if id(storage) not in buffers:
                source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                buffer = spare.pop() if spare else None
                if buffer is None or len(buffer) != len(source):
                    buffer = _allocate(len(source), pinned=source.is_cuda)
                buffers[id(storage)] = buffer.copy_(source, non_blocking=True)
        self._buffers = list(buffers.values())
        if any(tensor.is_cuda for tensor in tensors):
            torch.cuda.synchronize()
        return [
            torch.empty(0, dtype=tensor.dtype).set_(
                buffers[id(storage)].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            for tensor, storage in zip(tensors, storages, strict=True)
        ]


def _allocate(size: int, *, pinned: bool) -> Tensor:
    if pinned:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    # NumPy asks for huge pages, which are quicker to touch.
    return torch.from_numpy(np.empty(size, np.uint8))
