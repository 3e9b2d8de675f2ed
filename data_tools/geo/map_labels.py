"""Read buildings or roads from GeoJSON, shapefiles or GeoPackages, and place them on rasters."""

from collections import defaultdict
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from rasterio.crs import CRS
from shapely import Geometry, STRtree

from data_tools.errors import BadSample, UserError
from data_tools.geo import geojson, lines, outlines, rasters
from data_tools.shards.record import Skip

_GIS_EXTENSIONS = ("shp", "gpkg")
_EXTENSIONS = ("geojson", "json", *_GIS_EXTENSIONS)
# What `--crs` calls the coordinates of files that are drawn on one raster each.
_PIXELS = "pixels"


class Kind(NamedTuple):
    """Buildings or roads: the words for them, and how to take them from any geometry."""

    category: str
    noun: str
    geometry_type: str
    # Why a feature is skipped, and the option for features of that other kind.
    unusable: str
    other_option: str
    parts_in: Callable[[Geometry], list[Any]]


BUILDINGS = Kind(
    "building", "outline", "Polygon", "features without an area", "--roads", outlines.polygons_in
)
ROADS = Kind("road", "line", "LineString", "features without a line", "--outlines", lines.lines_in)


class MapLabels:
    """Buildings or roads in spatial indexes.

    Args:
        shapes: By their coordinate system or, if they are in pixels, by the name of their raster.
    """

    def __init__(self, kind: Kind, shapes: dict[CRS | str, list[Geometry]]) -> None:
        self._kind = kind
        self._trees = {system: STRtree(members) for system, members in shapes.items()}
        self._unseen = {system: np.ones(len(members), bool) for system, members in shapes.items()}
        self._in_pixels = any(isinstance(system, str) for system in shapes)

    @classmethod
    def read(
        cls, path: Path, kind: Kind, crs: str | None, layer: str | None
    ) -> Generator[Skip, None, "MapLabels"]:
        """Read a file, or a folder of them. Yields the skipped features, and returns the others.

        Args:
            crs: A coordinate system that overrides the one that each file states, or "pixels".
            layer: The layer of a GeoPackage that has several.
        """
        in_pixels = (crs or "").lower() == _PIXELS
        given = geojson.named_crs(crs, "--crs") if crs and not in_pixels else None
        shapes: dict[CRS | str, list[Geometry]] = defaultdict(list)
        has_features = False
        for name, file in rasters.named_files(path, _EXTENSIONS):
            features, stated = yield from _read_file(file, kind, layer)
            has_features |= any(feature.geometries for feature in features)
            found = []
            for feature in features:
                parts = [part for geometry in feature.geometries for part in kind.parts_in(geometry)]
                found += parts
                if not parts:
                    yield Skip(kind.unusable, feature.place)
            shapes[name if in_pixels else _system_of(file, found, given or stated)] += found
        if has_features and not any(shapes.values()):
            raise UserError(
                f"{path}: has no {kind.geometry_type} features; did you mean {kind.other_option}?"
            )
        return cls(kind, shapes)

    @property
    def unseen(self) -> int:
        """How many shapes lie on none of the rasters that `on` has been given."""
        return sum(int(marks.sum()) for marks in self._unseen.values())

    def on(self, raster: rasters.Raster, name: str) -> list[Geometry]:
        """Return the shapes that lie on the raster of this name, in its pixel coordinates."""
        frame = shapely.box(0, 0, raster.width, raster.height)
        if self._in_pixels:
            if name not in self._trees:
                raise BadSample(f"{raster.path}: no file of {self._kind.noun}s has that name")
            return list(self._within(frame, name))
        if not raster.crs:
            raise BadSample(
                f"{raster.path}: has no georeference to place {self._kind.noun}s by; "
                f"if they are drawn in its pixels, pass --crs {_PIXELS}"
            )
        # With many points along its edges, the frame can bend when it is reprojected.
        frame = raster.to_map(frame.segmentize(max(raster.width, raster.height) / 32))
        found = []
        for crs in self._trees:
            near = self._within(rasters.reprojected(frame, raster.crs, crs), crs)
            placed = raster.to_pixels(rasters.reprojected(near, crs, raster.crs))
            found += [part for shape in placed for part in self._kind.parts_in(shape)]
        return found

    def _within(self, frame: Geometry, system: CRS | str) -> np.ndarray:
        """Return one system's shapes that meet a frame, and mark them as seen."""
        near = np.sort(self._trees[system].query(frame, "intersects"))
        self._unseen[system][near] = False
        return self._trees[system].geometries[near]


def _read_file(
    file: Path, kind: Kind, layer: str | None
) -> Generator[Skip, None, tuple[list[geojson.Feature], Any]]:
    """Yield a file's damaged features, and return the others with the coordinate system that it states."""
    if file.suffix[1:].lower() in _GIS_EXTENSIONS:
        from data_tools.geo import gis_files  # Only now, as it loads a GDAL of its own.

        return (yield from gis_files.read_file(file, kind.geometry_type, layer))
    return (yield from geojson.read_file(file))


def _system_of(file: Path, shapes: list[Geometry], stated: Any) -> CRS:
    """Return a file's coordinate system, which is longitude and latitude unless one is stated or named."""
    system = stated if isinstance(stated, CRS) else geojson.named_crs(stated or "CRS84", file)
    if shapes and system.is_geographic and (abs(shapely.total_bounds(shapes)) > (360, 90, 360, 90)).any():
        raise UserError(
            f"{file}: these are not longitudes and latitudes; pass --crs EPSG:NUMBER, or --crs {_PIXELS}"
        )
    return system
