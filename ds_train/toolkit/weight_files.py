"""Find pretrained files, and give their tensors your model's names without reading them.

A `StoredTensor` is a tensor that is still on disk. A `WeightFile.convert` function renames and reshapes
those, so each rank reads only its own share of the values.
"""

from ds_train.modeling.hub import find_file, pretrained_file, pretrained_weights
from ds_train.tensors.formats.weight_files import open_tensors
from ds_train.tensors.stored import Shapes, StoredTensor, check_fit, in_memory, renamed

__all__ = [
    "Shapes",
    "StoredTensor",
    "check_fit",
    "find_file",
    "in_memory",
    "open_tensors",
    "pretrained_file",
    "pretrained_weights",
    "renamed",
]
