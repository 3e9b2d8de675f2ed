"""Read a checkpoint whose files have been checked, and open only those that hold the values asked for.

If each of a job's ranks opened every rank's file, a resume would grow with the square of their number. ZeRO
gives all ranks equal partitions, so rank 0's files tell what the others hold.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from operator import getitem
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from data_tools.util.torch_files import Checker
from ds_train.checkpoint.zero.files import SHARED_MODEL_FILE, ZeroFiles, model_file, optimizer_file
from ds_train.checkpoint.zero.frozen import FrozenIndex, frozen_file
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.tensors.floats import PRECISIONS
from ds_train.tensors.formats.checks import never
from ds_train.tensors.formats.safetensors_file import open_safetensors
from ds_train.tensors.stored import StoredTensor

# The entries of a rank's files that are its own. `ZeroCheckpoint` takes all others from rank 0's.
_OWN_ENTRIES = ("optimizer_state_dict", "frozen_param_fragments")


class OnDemandCheckpoint(ZeroCheckpoint):
    """A sound checkpoint of ds-train's, whose other ranks' files are opened when their values are read."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, never)

    def _open_files(self, checker: Checker) -> ZeroFiles:
        return _OnDemandFiles(self.folder, checker)

    def _open_frozen(self, index: FrozenIndex) -> dict[str, StoredTensor]:
        dtype = PRECISIONS[index["precision"]]
        open_part = cache(lambda rank: open_safetensors(self.folder / frozen_file(rank)))

        def stretches(name: str, length: int, start: int, stop: int) -> Iterator[np.ndarray]:
            while start < stop:
                rank, within = divmod(start, length)
                size = min(stop - start, length - within)
                yield from open_part(rank)[name].astype(dtype).stretches(within, within + size)
                start += size

        tensors = {}
        for name, shape in index["shapes"].items():
            length = math.ceil(math.prod(shape) / index["parts"])
            tensors[name] = StoredTensor(tuple(shape), dtype, partial(stretches, name, length))
        return tensors


class _OnDemandFiles(ZeroFiles):
    """Opens rank 0's files, and gives stand-ins for the others'."""

    def _list(self) -> list[str]:
        names = [
            SHARED_MODEL_FILE,
            model_file(0),
            optimizer_file(0, bf16=False),
            optimizer_file(0, bf16=True),
        ]
        return [name for name in names if (self.folder / name).is_file()]

    def open(self, name: str) -> Any:
        """Open a file of rank 0's. For another rank's, return an object with a `content` like rank 0's."""
        first = model_file(0) if "_model_" in name else optimizer_file(0, bf16=name.startswith("bf16_"))
        if name in (first, SHARED_MODEL_FILE):
            return super().open(name)
        content = super().open(first).content
        own_entries = {key: content[key] for key in _OWN_ENTRIES if key in content}
        return SimpleNamespace(content=_stand_in(own_entries, (), partial(super().open, name)))


def _stand_in(value: Any, keys: tuple[Any, ...], open_file: Callable[[], Any]) -> Any:
    """Copy the part of rank 0's content that `keys` lead to, with tensors that read another rank's file.

    Anything else, such as a count of steps, is the same on every rank. The last ranks' tensors may lack their
    padding, which is never read.
    """
    if isinstance(value, dict):
        return {key: _stand_in(item, (*keys, key), open_file) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stand_in(item, (*keys, index), open_file) for index, item in enumerate(value)]
    if not (isinstance(value, StoredTensor) and value.shape):
        return value

    def stretches(start: int, stop: int) -> Iterator[np.ndarray]:
        yield from reduce(getitem, keys, open_file().content).stretches(start, stop)

    return StoredTensor(value.shape, value.dtype, stretches)
