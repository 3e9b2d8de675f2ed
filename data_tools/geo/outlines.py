"""Convert buildings between rings of corners, masks and valid Shapely polygons."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import shapely
from shapely import Geometry, Polygon

# [corners, 2]: x and y, without a closing point.
Ring = np.ndarray

# How far simplifying may move an outline that was traced from pixels.
TRACED_TOLERANCE = 1.8
# A ring is a hole if this share of it lies in a building, and it covers less than this share of the building.
_MOSTLY = 0.9
# A gap in a raster's data cuts outlines only if it has more pixels than this.
_MIN_GAP_AREA = 50


def open_ring(points: Any) -> Ring:
    """Return points as a `Ring`, dropping each that the next one repeats, such as a closing point."""
    ring = np.asarray(points, float).reshape(-1, 2)
    return ring[(ring != np.roll(ring, -1, axis=0)).any(axis=1)]


def rings_of(polygon: Polygon) -> list[Ring]:
    """Return a polygon's outer ring, then its holes."""
    return [np.array(ring.coords)[:-1] for ring in (polygon.exterior, *polygon.interiors)]


def polygons_in(geometry: Geometry) -> list[Polygon]:
    """Return the parts of a geometry that have an area. An invalid geometry is repaired first."""
    if not geometry.is_valid:
        geometry = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return [part for part in parts if isinstance(part, Polygon) and part.area > 0]


def assembled(rings: Iterable[Ring], min_area: float = 0) -> list[Polygon]:
    """Assemble rings into buildings. A ring that lies within a clearly larger building is a hole in it.

    Args:
        rings: Rings in any order, each [corners, 2].
        min_area: Rings of this area or less are dropped.
    """
    filled = [part for ring in rings if len(ring) >= 3 for part in polygons_in(Polygon(ring))]
    buildings: list[Polygon] = []
    for shape in sorted((part for part in filled if part.area > min_area), key=lambda part: -part.area):
        for index, building in enumerate(buildings):
            if _MOSTLY * shape.area < building.intersection(shape).area < _MOSTLY * building.area:
                buildings[index : index + 1] = polygons_in(building - shape)
                break
        else:
            buildings.append(shape)
    return buildings


def traced(mask: np.ndarray) -> list[Polygon]:
    """Trace a boolean [height, width] mask into polygons that follow the edges of its pixels."""
    from rasterio import features  # Only now, as it loads GDAL, which training on outlines does not need.

    found = features.shapes(np.ascontiguousarray(mask, np.uint8), mask)
    return [part for shape, _ in found for part in polygons_in(shapely.geometry.shape(shape))]


def data_region(valid: np.ndarray) -> Geometry:
    """Return where a boolean [height, width] mask is true, with its tiny gaps filled."""
    region = shapely.box(0, 0, *valid.shape[::-1])
    if not valid.all():
        region -= shapely.union_all([gap for gap in traced(~valid) if gap.area > _MIN_GAP_AREA])
    return region


def clipped(polygons: Iterable[Polygon], valid: np.ndarray) -> list[Polygon]:
    """Clip polygons to where `valid`, a boolean [height, width] mask, has data. Tiny gaps are ignored."""
    region = data_region(valid)
    # A polygon that lies wholly inside is left alone, so that it keeps the order of its corners.
    inside = (polygon if region.covers(polygon) else polygon & region for polygon in polygons)
    return [part for geometry in inside for part in polygons_in(geometry)]


def with_holes_over(polygon: Polygon, area: float) -> Polygon:
    """Return the polygon with only those holes that are larger than `area`."""
    return Polygon(polygon.exterior, [hole for hole in polygon.interiors if Polygon(hole).area > area])


def coco_shape(polygon: Polygon, rings: Iterable[Ring]) -> dict[str, Any]:
    """Return COCO's `segmentation` for these rings, with the polygon's `bbox` and `area`."""
    left, top, right, bottom = polygon.bounds
    return {
        "segmentation": [ring.round(3).ravel().tolist() for ring in rings],
        "bbox": [round(value, 3) for value in (left, top, right - left, bottom - top)],
        "area": round(polygon.area, 3),
    }
