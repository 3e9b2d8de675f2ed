"""Find and read the image files that a user names for `predict`."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from data_tools.errors import UserError, placed
from data_tools.media import pictures
from data_tools.util.files import read_limited

__all__ = ["image_files", "read_image"]

_MAX_BYTES = 1 << 30


def image_files(paths: Iterable[Path]) -> list[Path]:
    """List these files, and in place of a folder the images in it and below it, apart from hidden ones.

    Raises:
        UserError: A path does not exist, or a folder has no image.
    """
    files = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
        found = _images_in(path) if path.is_dir() else [path]
        if not found:
            raise UserError(f"{path}: has no image files, such as .jpg or .png")
        files += found
    return files


def read_image(path: Path) -> np.ndarray:
    """Decode an image file to upright RGB, uint8 [height, width, 3], or raise a UserError that names it."""
    with placed(path):
        return pictures.decode(read_limited(path, _MAX_BYTES))


def _images_in(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix[1:].lower() in pictures.EXTENSIONS and path.is_file()
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
