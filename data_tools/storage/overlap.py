"""Keep a command's output apart from its inputs, however their paths are spelt."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from data_tools.errors import UserError
from data_tools.secrets import UrlParts
from data_tools.storage.location import Location

# A file's device and inode, or the real path of a file that is not there, or a URL.
_Identity = tuple[int, int] | str


def check_no_overlap(out: Location, inputs: Iterable[Location]) -> None:
    """Raise UserError if `out` is one of the inputs, lies inside one, or holds one."""
    output_lineage = _lineage(out)
    lineage_of_folder = lru_cache(1024)(_lineage)
    for given in inputs:
        if isinstance(given, Path) and not given.is_symlink() and given.is_file():
            input_lineage = [_identity(given), *lineage_of_folder(given.parent)]
        else:
            input_lineage = _lineage(given)
        if input_lineage[0] == output_lineage[0]:
            raise UserError(f"{out}: is this command's own input; name another place for the output")
        if input_lineage[0] in output_lineage:
            raise UserError(f"{out}: is inside this command's input {given}; name a place outside it")
        if output_lineage[0] in input_lineage:
            raise UserError(f"{out}: holds this command's input {given}; name another place for the output")


def lies_in(place: Location, folder: Location) -> bool:
    """Return whether `place` is `folder`, or anywhere below it."""
    return _lineage(folder)[0] in _lineage(place)


def _lineage(place: Location) -> list[_Identity]:
    """Return the identity of a place, and then of each folder above it, with links followed."""
    if isinstance(place, Path):
        real = Path(os.path.realpath(place))
        return [_identity(folder) for folder in (real, *real.parents)]
    parts = UrlParts.of((place / ".").text).place.rstrip("/").split("/")
    return [f"{place.protocol}://{'/'.join(parts[:count])}" for count in range(len(parts), 0, -1)]


def _identity(path: Path) -> _Identity:
    """Return a value that is equal for any two paths of the same file."""
    with suppress(OSError):
        status = path.stat()
        if status.st_ino:  # Some mounted stores have no inode numbers.
            return status.st_dev, status.st_ino
    return str(path)
