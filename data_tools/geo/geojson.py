"""Read building outlines from GeoJSON files in any coordinate system, and place them on rasters."""

import re
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from rasterio.crs import CRS
from rasterio.errors import CRSError
from shapely import Polygon, STRtree

from data_tools.errors import BadSample, UserError
from data_tools.geo import outlines, rasters
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.util import progress
from data_tools.util.json_stream import sections

DEGREES = CRS.from_epsg(4326)
_EPSG_CODE = re.compile(r"(?:.*EPSG[:/](?:[\d.]*[:/])?)?(\d{4,6})")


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


class Footprints:
    """Building outlines in a spatial index, one for each coordinate system."""

    def __init__(self, by_system: dict[CRS, list[Polygon]]) -> None:
        self._trees = {crs: STRtree(polygons) for crs, polygons in by_system.items()}
        self._unseen = {crs: np.ones(len(polygons), bool) for crs, polygons in by_system.items()}

    @classmethod
    def read(cls, path: Path, crs: str | None) -> Generator[Skip, None, "Footprints"]:
        """Read a GeoJSON file, or a folder of them. Yields the skipped features, and returns the outlines.

        Args:
            path: The file or folder.
            crs: A coordinate system that overrides the one that each file states.
        """
        by_system: dict[CRS, list[Polygon]] = defaultdict(list)
        given = named_crs(crs, "--crs") if crs else None
        for file in rasters.files_in(path, ("geojson", "json")).values():
            polygons, stated = yield from _read_file(file)
            system = given or named_crs(stated or "CRS84", file)
            if polygons and system.is_geographic and not _fit_on_globe(polygons):
                raise UserError(f"{file}: these are not longitudes and latitudes; pass --crs EPSG:NUMBER")
            by_system[system] += polygons
        return cls(by_system)

    @property
    def unseen(self) -> int:
        """How many outlines lie on none of the rasters that `on` has been given."""
        return sum(int(marks.sum()) for marks in self._unseen.values())

    def on(self, raster: rasters.Raster) -> list[Polygon]:
        """Return the outlines that lie on a raster, in its pixel coordinates."""
        if not raster.crs:
            raise BadSample(f"{raster.path}: has no georeference to place outlines by; use --masks")
        # With many points along its edges, the frame can bend when it is reprojected.
        step = max(raster.width, raster.height) / 32
        frame = raster.to_map(shapely.box(0, 0, raster.width, raster.height).segmentize(step))
        found = []
        for crs, tree in self._trees.items():
            near = np.sort(tree.query(rasters.reprojected(frame, raster.crs, crs), "intersects"))
            self._unseen[crs][near] = False
            placed = raster.to_pixels(rasters.reprojected(tree.geometries[near], crs, raster.crs))
            found += [part for polygon in placed for part in outlines.polygons_in(polygon)]
        return found


def _fit_on_globe(polygons: list[Polygon]) -> bool:
    return not (abs(shapely.total_bounds(polygons)) > (360, 90, 360, 90)).any()


def _read_file(file: Path) -> Generator[Skip, None, tuple[list[Polygon], Any]]:
    """Yield a file's skipped features, and return its polygons and the coordinate system it names, if any."""
    polygons = []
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
                polygons += yield from _read_features(file, features)
    if not has_features:
        raise UserError(f"{file}: has no 'features', so it is not a GeoJSON file")
    return polygons, stated


def _crs_name(properties: Any) -> Any:
    if not isinstance(properties, dict):
        return None
    return properties.get("name") or properties.get("code") or properties.get("href")


def _read_features(file: Path, features: Iterable[tuple[Any, Any]]) -> Generator[Skip, None, list[Polygon]]:
    """Yield the features that are skipped, and return the polygons of the others."""
    polygons = []
    for key, feature in features:
        progress.show()
        place = f"{file}, feature {key + 1 if isinstance(key, int) else key}"
        try:
            parts = list(_polygons(feature["geometry"]))
        except (TypeError, ValueError, KeyError, OverflowError):
            yield Skip(BAD_ROW, f"{place}: its geometry is not GeoJSON's, or not finite")
            continue
        polygons += parts
        if not parts:
            yield Skip("features without an area", place)
    return polygons


def _polygons(geometry: Any) -> Iterator[Polygon]:
    """Yield the valid polygons of a GeoJSON geometry. Points and lines have none."""
    geometry_type = str(geometry["type"]).lower() if geometry else None
    if geometry_type == "geometrycollection":
        for part in geometry["geometries"]:
            yield from _polygons(part)
    elif geometry_type in ("polygon", "multipolygon"):
        for part in filter(
            None, [geometry["coordinates"]] if geometry_type == "polygon" else geometry["coordinates"]
        ):
            shell, *holes = map(_ring, part)
            if len(shell) >= 3:
                yield from outlines.polygons_in(Polygon(shell, [hole for hole in holes if len(hole) >= 3]))


def _ring(points: Any) -> outlines.Ring:
    """Read a ring's x and y, without any height. Raises `ValueError` unless they are finite."""
    ring = np.array([(x, y) for x, y, *_ in points], float)
    if not (abs(ring) < 1e12).all():
        raise ValueError
    return outlines.open_ring(ring)
