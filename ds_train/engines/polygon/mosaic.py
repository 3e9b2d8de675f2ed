"""Join the parts of buildings that neighbouring windows have found."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import shapely
from shapely import Geometry, Polygon

from data_tools.geo import outlines

# Two parts are one building if they overlap by this share of the smaller, where both windows see them.
_SAME_BUILDING = 0.5
# A part adds nothing to a larger one that covers this share of it.
_REDUNDANT = 0.9
# In pixels: how far an outline may move when the corners along a seam are removed.
_SEAM_TOLERANCE = 1.0


class WindowResult(NamedTuple):
    """One window of a raster and the buildings or roads found in it, both in the raster's pixels."""

    window: Polygon
    shapes: list[Geometry]


def merge_windows(results: Iterable[WindowResult], min_hole: float) -> Iterator[Polygon]:
    """Yield whole buildings from the results of overlapping windows, which must come row by row.

    Only the buildings that a later window may reach are kept in memory.

    Args:
        min_hole: Where parts are joined, holes of at most this area are filled.
    """
    # Each row holds a building, and the area covered by the windows in which it was found.
    waiting = np.empty((0, 2), object)
    for top, row in groupby(results, lambda result: result.window.bounds[1]):
        is_done = shapely.bounds(waiting[:, 0])[:, 3] <= top
        yield from waiting[is_done, 0]
        waiting = waiting[~is_done]
        for window, buildings in row:
            is_near = shapely.intersects(waiting[:, 0], window)
            near = [(building, coverage) for building, coverage in waiting[is_near]]
            for building in buildings:
                near = _add_building(near, building, window, min_hole)
            waiting = np.concatenate([waiting[~is_near], np.array(near, object).reshape(-1, 2)])
    yield from waiting[:, 0]


def _add_building(
    known: list[tuple[Polygon, Geometry]], building: Polygon, coverage: Geometry, min_hole: float
) -> list[tuple[Polygon, Geometry]]:
    """Add a building to `known`, joined with each entry that is a part of the same building."""
    others = []
    for other, other_coverage in known:
        if (building & other).area > _SAME_BUILDING * min(
            (building & other_coverage).area, (other & coverage).area
        ):
            building, coverage = _join_parts(building, other, min_hole), coverage | other_coverage
        else:
            others.append((other, other_coverage))
    return [*others, (building, coverage)]


def _join_parts(first: Polygon, second: Polygon, min_hole: float) -> Polygon:
    """Return the union of two parts or, if one holds the other, that one with its corners unchanged."""
    smaller, larger = sorted((first, second), key=shapely.area)
    is_mostly_inside = (smaller & larger).area > _REDUNDANT * smaller.area
    if is_mostly_inside and larger.buffer(3 * _SEAM_TOLERANCE).covers(smaller):
        return larger
    union = max(outlines.polygons_in(smaller | larger), key=shapely.area)
    return outlines.with_holes_over(union, min_hole).simplify(_SEAM_TOLERANCE)
