"""Read the frozen parameters that a checkpoint keeps in `frozen/`, apart from DeepSpeed's files.

A run writes that folder's files once, and its later checkpoints hold hard links to them. Below stage 3 there
is one file of whole tensors. At stage 3 each rank writes one, with its flat partition of every tensor.
`ds_train/zero/frozen_weights.py` writes them.
"""

import copy
import math
from pathlib import Path
from typing import Any, TypedDict

from data_tools.errors import UserError
from ds_train.tensors.floats import PRECISIONS
from ds_train.tensors.formats.safetensors_file import open_safetensors
from ds_train.tensors.stored import StoredTensor, concatenate

FROZEN_FOLDER = "frozen"
# The key of the `FrozenIndex` in the model's file.
FROZEN_INDEX = "ds_train_frozen"
_MIN_FROZEN_VALUES = 1 << 22
# A trained value takes 12 to 16 bytes, so at this ratio the frozen ones are about 1% of a checkpoint.
_MAX_TRAINED_PER_FROZEN = 32


class FrozenIndex(TypedDict):
    """What the model's file records in place of the frozen parameters."""

    # The number of files.
    parts: int
    # The run's precision. A file holds a tensor in fewer bits if that changes no value.
    precision: str
    shapes: dict[str, list[int]]
    # Each key that was left out of the state dict, with its name in the files. Tied keys share one.
    names: dict[str, str]
    # The keys of the whole state dict.
    order: list[str]


def is_worth_storing_once(frozen_values: int, trained_values: int) -> bool:
    """Whether a model has enough frozen values to keep them in `frozen/`, which DeepSpeed cannot load."""
    return frozen_values >= max(_MIN_FROZEN_VALUES, trained_values / _MAX_TRAINED_PER_FROZEN)


def frozen_file(rank: int) -> str:
    """Return the path, within a checkpoint, of the frozen parameters that a rank wrote."""
    return f"{FROZEN_FOLDER}/part-{rank:05d}.safetensors"


def with_frozen_weights(model: dict[str, Any], frozen: dict[str, StoredTensor]) -> dict[str, Any]:
    """Return the content of a model's file with its frozen parameters back in the state dict.

    Args:
        model: The file's content, with a `FrozenIndex`. The result has none.
        frozen: What `open_frozen` gives for that index.
    """
    model = dict(model)
    index: FrozenIndex = model.pop(FROZEN_INDEX)
    entries = model["module"] | {key: frozen[name] for key, name in index["names"].items()}
    module = copy.copy(model["module"])  # It has the modules' versions as an attribute.
    module.clear()
    module.update((key, entries[key]) for key in index["order"])
    return model | {"module": module}


def open_frozen(index: FrozenIndex, folder: Path) -> dict[str, StoredTensor]:
    """Join each frozen parameter's parts, in the run's precision. No value is read yet."""
    files = []
    for rank in range(index["parts"]):
        path = folder / frozen_file(rank)
        if not path.is_file():
            raise UserError(f"{path}: missing")
        files.append(open_safetensors(path))
    dtype = PRECISIONS[index["precision"]]
    tensors = {}
    for name, shape in index["shapes"].items():
        padded = concatenate([file[name].astype(dtype) for file in files])
        tensors[name] = padded.part(0, math.prod(shape)).reshape(*shape)
    return tensors
