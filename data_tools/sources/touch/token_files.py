"""Read a touch sample's caption from a text file, or from a PyTorch file of CLIP's token ids."""

from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import BadSample, UserError
from data_tools.util.files import open_text
from data_tools.util.torch_files import TorchArchive

MAX_BYTES = 1 << 20


def text_fields(name: str) -> dict[str, Any]:
    """Read a caption file into a record's fields: `tokens` for a .pt file, and otherwise `caption`.

    Raises:
        BadSample: The file is too large, is damaged or holds something else.
    """
    path = Path(name)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: over the {MAX_BYTES >> 20} MiB limit for a caption")
        if path.suffix.lower() == ".pt":
            return {"tokens": _read_tokens(path)}
        with open_text(path) as file:
            return {"caption": file.read().strip()}
    except UserError as error:
        raise BadSample(str(error)) from None


def _read_tokens(path: Path) -> list[int]:
    """Read a saved pair of token ids and their mask, up to the end token, which has the highest id."""
    try:
        readers = TorchArchive(path, lambda _shape, _dtype, read: read).content
        ids, mask = (_first_row(read()) for read in readers)
        ids = ids[mask != 0]
        return ids[: ids.argmax() + 1].tolist()
    except (UserError, ValueError, TypeError, LookupError):
        raise BadSample(f"{path}: not a PyTorch file with a pair of token ids and their mask") from None


def _first_row(tensor: np.ndarray) -> np.ndarray:
    # With a stride of 0, a small file can claim a row of any length.
    return tensor.flat[: min(tensor.shape[-1], MAX_BYTES)].astype(np.int64)
