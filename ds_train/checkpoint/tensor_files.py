"""Open a weights file as named tensors that stay on disk until they are read."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from data_tools.errors import UserError
from data_tools.files import parse_json
from ds_train.checkpoint.torch_file import load_torch_file, widen
from ds_train.tensors import StoredTensor

_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U8": "u1",
    "BOOL": "?",
}
_WRAPPERS = ("state_dict", "model", "module")


def open_tensors(path: Path) -> dict[str, StoredTensor]:
    if path.suffix.lower() == ".safetensors":
        return _open_safetensors(path)
    content = load_torch_file(path)
    for wrapper in _WRAPPERS:
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    items = content.items() if isinstance(content, dict) else ()
    return {str(name): value for name, value in items if isinstance(value, StoredTensor)}


def _open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The library validates the file, but its NumPy reader can neither map a range nor read bfloat16."""
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise UserError(f"{path}: damaged safetensors file ({error})") from None
    mapped = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
    header = parse_json(mapped[8:start].tobytes().decode(), path)
    header.pop("__metadata__", None)

    def read(entry: dict[str, Any], first: int, last: int) -> np.ndarray:
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path}: tensors of type {entry['dtype']} are not supported")
        begin, end = entry["data_offsets"]
        return widen(np.frombuffer(mapped[start + begin : start + end], _DTYPES[entry["dtype"]])[first:last])

    return {name: StoredTensor(tuple(entry["shape"]), partial(read, entry)) for name, entry in header.items()}
