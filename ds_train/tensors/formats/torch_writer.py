"""Write a file that `torch.load` opens, without torch and without holding its tensors in memory."""

import copyreg
import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import UserError
from data_tools.util.pickles import Inert, inert_class
from data_tools.util.tensor_types import TORCH_STORAGES, name_of
from data_tools.util.torch_files import Size
from ds_train.tensors.checksums import Checksum, ChecksumWriter
from ds_train.tensors.formats.zip_writer import write_zip
from ds_train.tensors.stored import StoredTensor

_STORAGE_NAMES = {dtype: name for name, dtype in TORCH_STORAGES.items()}


def write_torch_file(path: Path, content: Any) -> Checksum:
    """Save an object as `torch.save` would, and return the file's checksum.

    Args:
        path: The file to create.
        content: Plain values and `StoredTensor`s, as `TorchFile` gives them. An `Inert` object is written
            as it was read, and is never run.
    """
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    try:
        pickler.dump(content)
    except pickle.PicklingError:
        raise UserError(
            f"{path.name}: cannot be rewritten, as it holds a tensor of an unsupported type, such as a "
            "quantised or sparse one"
        ) from None
    records: dict[str, Iterable[Any]] = {"data.pkl": [pickled.getvalue()], "byteorder": [b"little"]}
    for key, tensor in enumerate(pickler.tensors):
        records[f"data/{key}"] = (chunk.view(np.uint8) for chunk in tensor.chunks())
    records["version"] = [b"3\n"]
    with ChecksumWriter(path) as file:
        write_zip(file, ((f"archive/{name}", chunks) for name, chunks in records.items()))
    return file.checksum


@dataclass
class _Storage:
    """Marks the place in the pickle that refers to a tensor's bytes."""

    tensor: StoredTensor


class _Pickler(pickle._Pickler):
    """Pickles stand-ins under the names of what they stand for, and collects the tensors.

    This is the pure Python pickler, because the fast one imports every class that it names.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[StoredTensor] = []

    def save_global(self, value: Any, name: str | None = None) -> None:
        """Write the name of a class or function. A stand-in gets the name that it was read under."""
        if not (isinstance(value, type) and issubclass(value, Inert)):
            super().save_global(value, name)  # type: ignore[misc]
            return
        module, name = value.origin
        if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
            raise pickle.PicklingError
        self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())  # type: ignore[attr-defined]

    def persistent_id(self, value: Any) -> Any:
        """Return torch's reference to a storage, or None for any other value."""
        if not isinstance(value, _Storage):
            return None
        tensor = value.tensor
        key = str(len(self.tensors))
        self.tensors.append(tensor)
        if tensor.dtype in _STORAGE_NAMES:
            return "storage", inert_class("torch", _STORAGE_NAMES[tensor.dtype]), key, "cpu", tensor.size
        return "storage", inert_class("torch.storage", "UntypedStorage"), key, "cpu", tensor.nbytes

    def reducer_override(self, value: Any) -> Any:
        """Say how torch rebuilds a size, a tensor or an inert object."""
        if isinstance(value, Size):
            return inert_class("torch", "Size"), (tuple(value),)
        if isinstance(value, StoredTensor):
            shape = tuple(value.shape)
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            view: tuple[Any, ...] = (_Storage(value), 0, shape, strides, False, OrderedDict())
            if value.dtype in _STORAGE_NAMES:
                return inert_class("torch._utils", "_rebuild_tensor_v2"), view
            return inert_class("torch._utils", "_rebuild_tensor_v3"), (
                *view,
                inert_class("torch", name_of(value.dtype)),
            )
        if isinstance(value, Inert):
            contents = value.state, iter(value.appended), iter(value.items())
            if value.called:
                return type(value), value.args, *contents
            return copyreg.__newobj__, (type(value), *value.args), *contents  # type: ignore[attr-defined]
        if type(value).__module__ == Size.__module__:  # A storage of the reader's, outside any tensor.
            return Inert, ()
        return NotImplemented
