"""Read windows of a raster of any size, as 8-bit RGB."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import numpy as np
import rasterio
import shapely
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from data_tools.errors import BadSample, UserError
from data_tools.packing import media_files
from data_tools.shards.mapping import natural_order

EXTENSIONS = ("tif", "tiff", "png", "jpg", "jpeg")
# GDAL's other formats stay off: some of them name further files, or addresses.
_DRIVERS = ["GTiff", "PNG", "JPEG"]
_CACHE_BYTES = 64 << 20
# Pixels of over 8 bits are stretched between these percentiles, measured on an overview of this side.
_PERCENTILES = (2, 98)
_SURVEY_SIDE = 1024
_COLOURS = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
GDAL_ERRORS = (RasterioError, CPLE_BaseError)

# For each band, the values that become 0 and 255.
Levels = list[list[float]]


def named_files(path: Path, extensions: Sequence[str]) -> list[tuple[str, Path]]:
    """Find a file, or the files at any depth of a folder, each with its relative path without extension."""
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path}: no such file or folder")
        return [(path.stem, path)]
    found = []
    for file in sorted(path.rglob("*"), key=lambda file: natural_order(str(file))):
        relative = file.relative_to(path)
        is_hidden = any(map(media_files.is_hidden, relative.parts))
        if media_files.has_extension(file.name, extensions) and not is_hidden:
            found.append((str(relative.with_suffix("")), file))
    if not found:
        raise UserError(f"{path}: holds no {', '.join(extensions)} files")
    return found


def files_in(path: Path) -> dict[str, Path]:
    """Find a raster, or the rasters in a folder, by the names that `named_files` gives them."""
    found: dict[str, Path] = {}
    for name, file in named_files(path, EXTENSIONS):
        if found.setdefault(name, file) != file:
            raise UserError(f"{file}: differs from {found[name]} only in its extension")
    return found


def window_starts(length: int, side: int, overlap: int) -> list[int]:
    """Return where each window starts along one axis. The last is moved back to end at the edge."""
    return [*range(0, length - side, side - overlap), max(length - side, 0)]


def reprojected(geometries: Any, source: Any, target: Any) -> Any:
    """Transform a geometry, or an array of them, from one coordinate system to another."""
    if source == target:
        return geometries
    return shapely.transform(
        geometries, lambda points: np.transpose(warp.transform(source, target, *points.T))
    )


@contextmanager
def opened(path: Path, bands: Sequence[int] = (), levels: Levels | None = None) -> Iterator["Raster"]:
    """Open a raster. A failure to read it, here or inside the block, becomes a `BadSample`.

    Args:
        path: A GeoTIFF, PNG or JPEG.
        bands: One or three band numbers, from 1. By default they are detected.
        levels: The values that become 0 and 255. By default they are measured.
    """
    try:
        with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
            with catch_warnings(action="ignore", category=NotGeoreferencedWarning):
                file = rasterio.DatasetReader(path.absolute(), _DRIVERS)
            with file:
                yield Raster(path, file, bands, levels)
    except GDAL_ERRORS as error:
        raise BadSample(f"{path}: not a readable GeoTIFF, PNG or JPEG: {error.__cause__ or error}") from None


class Raster:
    """An open raster, with its `width`, `height` and `crs`, which is None without a georeference."""

    def __init__(self, path: Path, file: Any, bands: Sequence[int], levels: Levels | None) -> None:
        self.path = path
        self._file = file
        self._levels = levels
        self.width, self.height = file.width, file.height
        self.crs = file.crs or None
        self._bands = list(bands) or _default_bands(file)
        if len(self._bands) not in (1, 3) or not set(self._bands) <= set(file.indexes):
            raise UserError(f"{path}: name one or three of its bands, from 1 to {file.count}")
        if file.transform.is_degenerate or "complex" in file.dtypes[0]:
            raise BadSample(f"{path}: its georeference is flat, or its pixels are complex numbers")

    @cached_property
    def levels(self) -> Levels:
        """The values that become 0 and 255. All but 8-bit pixels use the whole raster's percentiles."""
        if self._levels or self._file.dtypes[0] == "uint8":
            return self._levels or [[0, 255]]
        values, valid = self._read(out_shape=self._shrunk(_SURVEY_SIDE))
        return np.percentile(values[valid], _PERCENTILES, axis=0).T.tolist() if valid.any() else [[0, 1]]

    def values(self, left: int, top: int, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Read a square window as it is stored.

        Returns:
            The values, [side, side, bands], and a boolean [side, side] mask of where there is data. There is
                none beyond the raster's edges.
        """
        width, height = min(side, self.width - left), min(side, self.height - top)
        values, valid = self._read(window=Window(left, top, width, height))
        beyond = ((0, side - height), (0, side - width))
        return np.pad(values, (*beyond, (0, 0))), np.pad(valid, beyond)

    def pixels(self, left: int, top: int, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Read a square window as an image.

        Returns:
            uint8 RGB [side, side, 3], black where there is no data, and a boolean [side, side] mask of where
                there is.
        """
        values, valid = self.values(left, top, side)
        return self._rgb(values, valid), valid

    def overview(self, side: int) -> np.ndarray:
        """Read the whole raster as uint8 RGB [height, width, 3], with its longer side at most `side`."""
        return self._rgb(*self._read(out_shape=self._shrunk(side)))

    def to_map(self, geometries: Any) -> Any:
        """Transform geometries from pixel coordinates to map coordinates."""
        return _moved(geometries, self._file.transform)

    def to_pixels(self, geometries: Any) -> Any:
        """Transform geometries from map coordinates to pixel coordinates."""
        return _moved(geometries, ~self._file.transform)

    def _shrunk(self, side: int) -> tuple[int, int]:
        scale = min(1, side / max(self.width, self.height))
        return max(1, round(self.height * scale)), max(1, round(self.width * scale))

    def _read(self, **part: Any) -> tuple[np.ndarray, np.ndarray]:
        values = self._file.read(self._bands, **part).transpose(1, 2, 0)
        valid = self._file.read_masks(self._bands, **part).any(axis=0)
        return values, valid & np.isfinite(values).all(axis=-1)

    def _rgb(self, values: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Convert palette, grey or high-depth values to uint8 RGB, black where they are not valid."""
        if self._file.colorinterp[0] == ColorInterp.palette:
            palette = np.array(list(self._file.colormap(1).values()), np.uint8)[:, :3]
            values = palette.take(values[..., 0], 0, mode="clip")
        elif values.dtype != np.uint8:
            low, high = np.array(self.levels, np.float32).T
            finite = np.where(valid[..., None], values, 0).astype(np.float32)
            shares = (finite - low) / (high - low).clip(min=1e-9)
            values = (255 * shares.clip(0, 1)).round().astype(np.uint8)
        return values * np.repeat(valid[..., None], 3, axis=-1)


def _default_bands(file: Any) -> list[int]:
    """Choose the bands marked red, green and blue, or else the first three, or else the first."""
    if set(_COLOURS) <= set(file.colorinterp):
        return [file.colorinterp.index(colour) + 1 for colour in _COLOURS]
    return [1, 2, 3] if file.count >= 3 else [1]


def _moved(geometries: Any, transform: Any) -> Any:
    """Apply an affine transform to geometries."""
    matrix = np.reshape(transform[:6], (2, 3))
    return shapely.transform(geometries, lambda points: points @ matrix[:, :2].T + matrix[:, 2])
