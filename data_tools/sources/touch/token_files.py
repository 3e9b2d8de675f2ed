"""Published captions, which torch saved as CLIP's token ids and their mask. They are read without torch."""

import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import BadSample, UserError
from data_tools.util import pickles
from data_tools.util.files import open_text

MAX_BYTES = 1 << 20
_STORAGES = {
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "FloatStorage": "<f4",
    "BoolStorage": "?",
    "ByteStorage": "u1",
}


def text_fields(name: str) -> dict[str, Any]:
    path = Path(name)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: over the {MAX_BYTES >> 20} MiB limit for a caption")
        if path.suffix.lower() == ".pt":
            return {"tokens": _tokens(path)}
        with open_text(path) as file:
            return {"caption": file.read().strip()}
    except UserError as error:
        raise BadSample(str(error)) from None
    except (zipfile.BadZipFile, zlib.error, ValueError, TypeError, LookupError, AttributeError, RuntimeError):
        raise BadSample(f"{path}: not a PyTorch file with a pair of token ids and their mask") from None


def _tokens(path: Path) -> list[int]:
    """Up to the end token, which has the highest id."""
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]

        def member(name: str) -> bytes:
            with archive.open(f"{folder}/{name}") as file:
                return file.read(MAX_BYTES)

        def storage(reference: Any) -> np.ndarray:
            return np.frombuffer(member(f"data/{reference[2]}"), _STORAGES[reference[1].origin[1]])

        def tensor(values: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
            return values[offset :: strides[-1]][: shape[-1]]

        known = {"torch._utils._rebuild_tensor_v2": tensor}
        pair = pickles.load(io.BytesIO(member("data.pkl")), path, known, storage)
    ids, mask = (np.asarray(part, np.int64).reshape(-1) for part in pair)
    ids = ids[mask != 0]
    return ids[: ids.argmax() + 1].tolist()
