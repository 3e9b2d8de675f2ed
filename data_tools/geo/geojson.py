"""Read the polygons and lines of GeoJSON files, in any coordinate system."""

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from rasterio.crs import CRS
from rasterio.errors import CRSError
from shapely import Geometry, LineString, Polygon

from data_tools.errors import UserError
from data_tools.geo import outlines
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.util import progress
from data_tools.util.json_stream import sections

MAX_COORDINATE = 1e12
DEGREES = CRS.from_epsg(4326)
_EPSG_CODE = re.compile(r"(?:.*EPSG[:/](?:[\d.]*[:/])?)?(\d{4,6})")


class Feature(NamedTuple):
    """A feature's geometries, which may be invalid, and its place in its file for messages."""

    place: str
    geometries: list[Geometry]


def named_crs(name: Any, place: object) -> CRS:
    """Return the coordinate system that an EPSG code or `CRS84` names. Longitude always comes first.

    Only codes are accepted, because GDAL would take other text for a file or an address to open.
    """
    text = str(name).strip().upper()
    if text.endswith("CRS84"):
        return DEGREES
    code = _EPSG_CODE.fullmatch(text)
    if code:
        with suppress(CRSError), rasterio.Env():
            return CRS.from_epsg(int(code[1]))
    raise UserError(f"{place}: {str(name)[:80]!r} is not a known coordinate system; pass --crs EPSG:NUMBER")


def read_file(file: Path) -> Generator[Skip, None, tuple[list[Feature], Any]]:
    """Yield a file's damaged features, and return the others with the coordinate system it names, if any."""
    parsed = []
    stated = None
    has_features = False
    with sections(file) as found:
        for section in found:
            if section.name == "crs":
                stated = _crs_name(dict(section.entries).get("properties"))
            elif section.name in ("features", "geometry"):
                has_features = True
                is_list = section.name == "features"  # Otherwise the file is a single feature.
                features = section.entries if is_list else [(0, {"geometry": dict(section.entries)})]
                parsed += yield from _read_features(file, features)
    if not has_features:
        raise UserError(f"{file}: has no 'features', so it is not a GeoJSON file")
    return parsed, stated


def _crs_name(properties: Any) -> Any:
    if not isinstance(properties, dict):
        return None
    return properties.get("name") or properties.get("code") or properties.get("href")


def _read_features(file: Path, features: Iterable[tuple[Any, Any]]) -> Generator[Skip, None, list[Feature]]:
    """Yield the features that are damaged, and return the others."""
    parsed = []
    for key, feature in features:
        progress.show()
        place = f"{file}, feature {key + 1 if isinstance(key, int) else key}"
        try:
            parsed.append(Feature(place, list(_geometries(feature["geometry"]))))
        except (TypeError, ValueError, KeyError, OverflowError):
            yield Skip(BAD_ROW, f"{place}: its geometry is not GeoJSON's, or not finite")
    return parsed


def _geometries(geometry: Any) -> Iterator[Geometry]:
    """Yield the polygons and lines of a GeoJSON geometry."""
    geometry_type = str(geometry["type"]).lower() if geometry else ""
    if geometry_type == "geometrycollection":
        for part in geometry["geometries"]:
            yield from _geometries(part)
    elif geometry_type in ("multipolygon", "multilinestring"):
        for part in geometry["coordinates"]:
            yield from _geometries({"type": geometry_type.removeprefix("multi"), "coordinates": part})
    elif geometry_type == "polygon" and geometry["coordinates"]:
        shell, *holes = (outlines.open_ring(_points(ring)) for ring in geometry["coordinates"])
        if len(shell) >= 3:
            yield Polygon(shell, [hole for hole in holes if len(hole) >= 3])
    elif geometry_type == "linestring" and len(geometry["coordinates"]) >= 2:
        yield LineString(_points(geometry["coordinates"]))


def _points(positions: Any) -> np.ndarray:
    """Read x and y as [points, 2], without any height. Raises `ValueError` unless they are finite."""
    points = np.array([(x, y) for x, y, *_ in positions], float)
    if not (abs(points) < MAX_COORDINATE).all():
        raise ValueError
    return points
