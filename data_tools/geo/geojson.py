"""Building outlines from GeoJSON files, in any coordinate system."""

import re
from collections import defaultdict
from collections.abc import Generator, Iterator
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


def named_crs(name: Any, place: object) -> CRS:
    """Only codes: GDAL would take other text for a file or an address. Longitude always comes first."""
    text = str(name).strip().upper()
    if text.endswith("CRS84"):
        return DEGREES
    try:
        if code := re.fullmatch(r"(?:.*EPSG[:/](?:[\d.]*[:/])?)?(\d{4,6})", text):
            with rasterio.Env():
                return CRS.from_epsg(int(code[1]))
    except CRSError:
        pass
    raise UserError(f"{place}: {str(name)[:80]!r} is not a known coordinate system; pass --crs EPSG:NUMBER")


class Footprints:
    """The outlines of some files, found by where they lie."""

    def __init__(self, by_system: dict[CRS, list[Polygon]]) -> None:
        self._trees = {crs: STRtree(polygons) for crs, polygons in by_system.items()}
        self._unseen = {crs: np.ones(len(polygons), bool) for crs, polygons in by_system.items()}

    @classmethod
    def read(cls, path: Path, crs: str | None) -> Generator[Skip, None, "Footprints"]:
        by_system: dict[CRS, list[Polygon]] = defaultdict(list)
        given = named_crs(crs, "--crs") if crs else None
        for file in rasters.files_in(path, ("geojson", "json")).values():
            polygons, stated = yield from _read_file(file)
            system = given or (named_crs(stated, file) if stated else DEGREES)
            if (
                polygons
                and system.is_geographic
                and (abs(shapely.total_bounds(polygons)) > (360, 90) * 2).any()
            ):
                raise UserError(f"{file}: these are not longitudes and latitudes; pass --crs EPSG:NUMBER")
            by_system[system] += polygons
        return cls(by_system)

    @property
    def unseen(self) -> int:
        """How many have met no raster."""
        return sum(int(marks.sum()) for marks in self._unseen.values())

    def on(self, raster: rasters.Raster) -> list[Polygon]:
        """In its pixels."""
        if not raster.crs:
            raise BadSample(f"{raster.path}: has no georeference to place outlines by; use --masks")
        frame = shapely.box(0, 0, raster.width, raster.height).segmentize(
            max(raster.width, raster.height) / 32
        )
        found = []
        for crs, tree in self._trees.items():
            near = np.sort(
                tree.query(rasters.reprojected(raster.to_map(frame), raster.crs, crs), "intersects")
            )
            self._unseen[crs][near] = False
            placed = raster.to_pixels(rasters.reprojected(tree.geometries[near], crs, raster.crs))
            found += [part for polygon in placed for part in outlines.polygons_in(polygon)]
        return found


def _read_file(file: Path) -> Generator[Skip, None, tuple[list[Polygon], Any]]:
    """Returns the polygons, and the name of their coordinate system if the file has one."""
    polygons, stated, has_features = [], None, False
    with sections(file) as found:
        for section in found:
            if section.name == "crs" and isinstance(about := dict(section.entries).get("properties"), dict):
                stated = about.get("name") or about.get("code") or about.get("href")
            elif section.name in ("features", "geometry"):
                has_features, is_one = True, section.name == "geometry"
                for at, feature in [(0, {"geometry": dict(section.entries)})] if is_one else section.entries:
                    progress.show()
                    place = f"{file}, feature {at + 1 if isinstance(at, int) else at}"
                    try:
                        parts = list(_polygons(feature["geometry"]))
                    except (TypeError, ValueError, KeyError, OverflowError):
                        yield Skip(BAD_ROW, f"{place}: its geometry is not GeoJSON's, or not finite")
                        continue
                    polygons += parts
                    if not parts:
                        yield Skip("features without an area", place)
    if not has_features:
        raise UserError(f"{file}: has no 'features', so it is not a GeoJSON file")
    return polygons, stated


def _polygons(geometry: Any) -> Iterator[Polygon]:
    kind = str(geometry["type"]).lower() if geometry else None
    if kind == "geometrycollection":
        for part in geometry["geometries"]:
            yield from _polygons(part)
    elif kind in ("polygon", "multipolygon"):
        for part in filter(None, [geometry["coordinates"]] if kind == "polygon" else geometry["coordinates"]):
            shell, *holes = map(_ring, part)
            if len(shell) >= 3:
                yield from outlines.polygons_in(Polygon(shell, [hole for hole in holes if len(hole) >= 3]))


def _ring(points: Any) -> outlines.Ring:
    ring = np.array([(x, y) for x, y, *_ in points], float)
    if not (abs(ring) < 1e12).all():
        raise ValueError
    return outlines.open_ring(ring)
