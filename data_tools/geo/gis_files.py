"""Read the geometries of shapefiles and GeoPackages, with pyogrio."""

from collections.abc import Generator
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from pyogrio.util import vsi_path
from rasterio.crs import CRS
from shapely import Geometry

from data_tools.errors import UserError, first_line
from data_tools.geo.geojson import MAX_COORDINATE, Feature
from data_tools.shards.record import BAD_ROW, Skip

# Each format's name and first bytes. GDAL would open any of its formats, and some name further addresses.
_FORMATS = {".shp": ("shapefile", b"\0\0\x27\x0a"), ".gpkg": ("GeoPackage", b"SQLite format 3\0")}


def read_file(
    file: Path, geometry_type: str, layer: str | None
) -> Generator[Skip, None, tuple[list[Feature], CRS | None]]:
    """Yield a file's damaged features, and return the others with its coordinate system, if it has one.

    Args:
        geometry_type: "Polygon" or "LineString", by which a GeoPackage's layer is chosen.
        layer: The name of the layer to read instead.
    """
    name, signature = _FORMATS[file.suffix.lower()]
    with file.open("rb") as opened:
        if opened.read(len(signature)) != signature:
            raise UserError(f"{file}: is not a {name}")
    try:
        chosen = _choose_layer(file, geometry_type, layer) if name == "GeoPackage" else None
        about, _, stored, _ = pyogrio.raw.read(_gdal_path(file), layer=chosen, columns=[], force_2d=True)
    except (DataSourceError, DataLayerError) as error:
        raise UserError(f"{file}: not a readable {name}: {first_line(error)}") from None
    if name == "shapefile":
        _check_whole(file)
    found = []
    for number, payload in enumerate(stored, 1):
        place = f"{file}, feature {number}"
        geometry = shapely.from_wkb(payload, on_invalid="fix")
        if _is_finite(geometry):
            found.append(Feature(place, [geometry] if geometry else []))
        else:
            yield Skip(BAD_ROW, f"{place}: its geometry is not finite")
    return found, _system(about["crs"])


def _gdal_path(file: Path) -> str:
    """Spell a path so that pyogrio takes it literally. It would read "!" as the end of an archive's name."""
    path = str(file.absolute())
    return path if vsi_path(path) == path else f"/vsisubfile/0,{path}"


def _choose_layer(file: Path, geometry_type: str, name: str | None) -> str:
    """Return the layer of this name, or else the only one that can hold this type of geometry."""
    types = {layer: kind for layer, kind in pyogrio.list_layers(_gdal_path(file)) if kind}
    listed = ", ".join(f"{layer} ({kind})" for layer, kind in types.items()) or "none"
    if name and name not in types:
        raise UserError(f"{file}: has no layer {name!r}; its layers are {listed}")
    fitting = [layer for layer, kind in types.items() if geometry_type in kind or kind == "Unknown"]
    candidates = [name] if name else fitting or list(types)
    if len(candidates) != 1:
        raise UserError(f"{file}: choose a layer with --layer NAME; its layers are {listed}")
    return candidates[0]


def _check_whole(file: Path) -> None:
    """Refuse a shapefile that is shorter than its header says. GDAL would read its lost features as empty."""
    with file.open("rb") as opened:
        words = int.from_bytes(opened.read(28)[24:], "big")
    if file.stat().st_size < 2 * words:
        raise UserError(f"{file}: is cut short")


def _is_finite(geometry: Geometry | None) -> bool:
    return bool(np.all(abs(shapely.get_coordinates(geometry)) < MAX_COORDINATE))


def _system(stated: str | None) -> CRS | None:
    """Parse an EPSG code or WKT from GDAL. A GeoPackage without a system has a stand-in, which is ignored."""
    if not stated or "Undefined" in stated:
        return None
    return CRS.from_user_input(stated)
