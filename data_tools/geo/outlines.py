"""Buildings as valid polygons, from and to rings of corners and masks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import shapely
from rasterio import features
from shapely import Geometry, Polygon

# [corners, 2]: x and y, without a closing point.
Ring = np.ndarray

# How far simplifying may move an outline that was traced from pixels.
TRACED_TOLERANCE = 1.8
_MOSTLY, _SPECK = 0.9, 50


def open_ring(points: Any) -> Ring:
    """Without any point that the next one repeats, so it need not have been closed."""
    ring = np.asarray(points, float).reshape(-1, 2)
    return ring[(ring != np.roll(ring, -1, axis=0)).any(axis=1)]


def rings_of(polygon: Polygon) -> list[Ring]:
    """The outside, then the holes."""
    return [np.array(ring.coords)[:-1] for ring in (polygon.exterior, *polygon.interiors)]


def polygons_in(geometry: Geometry) -> list[Polygon]:
    """Its parts that have an area. Valid ones keep their corners, and others are repaired."""
    if not geometry.is_valid:
        geometry = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return [part for part in parts if isinstance(part, Polygon) and part.area > 0]


def assembled(rings: Iterable[Ring], min_area: float = 0) -> list[Polygon]:
    """A ring that lies within a clearly larger building is a hole in it."""
    filled = [part for ring in rings if len(ring) >= 3 for part in polygons_in(Polygon(ring))]
    buildings: list[Polygon] = []
    for shape in sorted((one for one in filled if one.area > min_area), key=lambda one: -one.area):
        for at, building in enumerate(buildings):
            if _MOSTLY * shape.area < building.intersection(shape).area < _MOSTLY * building.area:
                buildings[at : at + 1] = polygons_in(building - shape)
                break
        else:
            buildings.append(shape)
    return buildings


def traced(mask: np.ndarray) -> list[Polygon]:
    """Along the edges of a boolean mask's pixels."""
    found = features.shapes(np.ascontiguousarray(mask, np.uint8), mask)
    return [part for shape, _ in found for part in polygons_in(shapely.geometry.shape(shape))]


def clipped(polygons: Iterable[Polygon], valid: np.ndarray) -> list[Polygon]:
    """Their parts on a boolean mask of where there is data. Specks without any cut nothing out."""
    region = shapely.box(0, 0, *valid.shape[::-1])
    if not valid.all():
        region -= shapely.union_all([gap for gap in traced(~valid) if gap.area > _SPECK])
    return [part for one in polygons for part in polygons_in(one if region.covers(one) else one & region)]


def with_holes_over(polygon: Polygon, area: float) -> Polygon:
    return Polygon(polygon.exterior, [hole for hole in polygon.interiors if Polygon(hole).area > area])


def coco_shape(polygon: Polygon, rings: Iterable[Ring]) -> dict[str, Any]:
    left, top, right, bottom = polygon.bounds
    return {
        "segmentation": [ring.round(3).ravel().tolist() for ring in rings],
        "bbox": [round(value, 3) for value in (left, top, right - left, bottom - top)],
        "area": round(polygon.area, 3),
    }
