"""Read and write safetensors files.

The library validates a file here, but it can neither map part of a tensor nor write a chunk at a time.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from data_tools.errors import UserError
from data_tools.util.files import parse_json
from data_tools.util.tensor_types import BY_NAME
from ds_train.tensors.checksums import Checksum, ChecksumWriter
from ds_train.tensors.stored import StoredTensor, in_memory

_DTYPES = {
    "F64": BY_NAME["float64"],
    "F32": BY_NAME["float32"],
    "F16": BY_NAME["float16"],
    "BF16": BY_NAME["bfloat16"],
    "F8_E4M3": BY_NAME["float8_e4m3fn"],
    "F8_E5M2": BY_NAME["float8_e5m2"],
    "C64": BY_NAME["complex64"],
    "BOOL": BY_NAME["bool"],
    **{f"I{bits}": BY_NAME[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": BY_NAME[f"uint{bits}"] for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Memory-map a safetensors file, and return its tensors by name."""
    path.stat()  # The library's error for a missing file lacks the usual fields.
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise UserError(f"{path}: damaged safetensors file ({error})") from None
    mapped = np.memmap(path, mode="r").data
    start = 8 + int.from_bytes(mapped[:8], "little")
    header = parse_json(mapped[8:start].tobytes().decode(), path)
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path}: {name} has the unsupported type {entry['dtype']}")
        begin, end = entry["data_offsets"]
        values = np.frombuffer(mapped[start + begin : start + end], _DTYPES[entry["dtype"]])
        tensors[name] = in_memory(values.reshape(entry["shape"]))
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, StoredTensor]) -> Checksum:
    """Write tensors a chunk at a time, and return the file's checksum."""
    # The widest types go first, which leaves every tensor aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in ordered.items():
        offsets = [start, start + tensor.nbytes]
        entries[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        start += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with ChecksumWriter(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in ordered.values():
            for chunk in tensor.chunks():
                file.write(chunk.view(np.uint8))
    return file.checksum
