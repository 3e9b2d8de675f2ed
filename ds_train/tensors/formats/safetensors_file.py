"""Safetensors files. The library validates them, but can neither map a range nor write in a stream."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from data_tools.errors import UserError
from data_tools.util.files import parse_json
from ds_train.tensors.checksums import Checksum, ChecksumWriter
from ds_train.tensors.formats.dtypes import SAFETENSORS
from ds_train.tensors.stored import StoredTensor, in_memory

_CODES = {dtype: code for code, dtype in SAFETENSORS.items()}


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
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
        if entry["dtype"] not in SAFETENSORS:
            raise UserError(f"{path}: {name} has the unsupported type {entry['dtype']}")
        begin, end = entry["data_offsets"]
        values = np.frombuffer(mapped[start + begin : start + end], SAFETENSORS[entry["dtype"]])
        tensors[name] = in_memory(values.reshape(entry["shape"]))
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, StoredTensor]) -> Checksum:
    # The widest types go first, which leaves every tensor aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    with ChecksumWriter(path) as file:
        header = json.dumps({"__metadata__": {"format": "pt"}, **dict(_entries(ordered))}).encode()
        header += b" " * (-len(header) % 8)
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in ordered.values():
            for chunk in tensor.chunks():
                file.write(chunk.view(np.uint8))
    return file.checksum


def _entries(tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[str, dict[str, object]]]:
    start = 0
    for name, tensor in tensors.items():
        offsets = [start, start + tensor.nbytes]
        yield name, {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        start += tensor.nbytes
