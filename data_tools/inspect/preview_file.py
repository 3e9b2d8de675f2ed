"""Save a preview page, over nothing but an earlier one."""

import re
from collections.abc import Sequence
from pathlib import Path

from data_tools.errors import UserError
from data_tools.inspect.preview import page
from data_tools.reader import Dataset
from data_tools.storage.overlap import check_apart
from data_tools.util.files import write_atomically

_PAGE_START = re.compile(rb'<!doctype html>.*<input type="checkbox" id="labels" checked> Masks', re.DOTALL)
_START_BYTES = 64 << 10


def write_preview(dataset: Dataset, rows: Sequence[int], out: Path, overwrite: bool) -> None:
    """Write a page of these rows to `out`, whole or not at all."""
    if out.exists() and not overwrite:
        raise UserError(f"{out}: already exists; name a new file, or pass --overwrite")
    check_apart(out, dataset.locations())
    if out.exists() and not _is_replaceable(out):
        raise UserError(f"{out}: is not a preview page, so it is not replaced; name a new file")
    text = page(dataset, rows).encode(errors="replace").decode()
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, text)


def _is_replaceable(path: Path) -> bool:
    """Whether this is a preview, or an empty file such as `mktemp` makes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    return not start or bool(_PAGE_START.match(start))
