"""Join the parts of buildings that neighbouring windows have found."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import shapely
from shapely import Geometry, Polygon

from data_tools.geo import outlines

# Of the smaller of two parts, where both windows could see them.
_SAME_BUILDING = 0.5
# Of a part that adds nothing to a larger one.
_REDUNDANT = 0.9
_SEAM_TOLERANCE = 1.0


class Finding(NamedTuple):
    window: Polygon
    buildings: list[Polygon]


def merged(findings: Iterable[Finding], min_hole: float) -> Iterator[Polygon]:
    """Windows come row by row. Only the buildings that a later one may reach are kept in memory."""
    # Each row is a building, and all that its windows have covered.
    waiting = np.empty((0, 2), object)
    for top, row in groupby(findings, lambda finding: finding.window.bounds[1]):
        is_done = shapely.bounds(waiting[:, 0])[:, 3] <= top
        yield from waiting[is_done, 0]
        waiting = waiting[~is_done]
        for window, buildings in row:
            is_near = shapely.intersects(waiting[:, 0], window)
            near = [(building, seen) for building, seen in waiting[is_near]]
            for building in buildings:
                near = _with(near, building, window, min_hole)
            waiting = np.concatenate([waiting[~is_near], np.array(near, object).reshape(-1, 2)])
    yield from waiting[:, 0]


def _with(
    known: list[tuple[Polygon, Geometry]], building: Polygon, seen: Geometry, min_hole: float
) -> list[tuple[Polygon, Geometry]]:
    others = []
    for other, other_seen in known:
        if (building & other).area > _SAME_BUILDING * min((building & other_seen).area, (other & seen).area):
            building, seen = _joined(building, other, min_hole), seen | other_seen
        else:
            others.append((other, other_seen))
    return [*others, (building, seen)]


def _joined(first: Polygon, second: Polygon, min_hole: float) -> Polygon:
    """Their union, unless one window saw the whole building: then its corners stay as they are."""
    smaller, larger = sorted((first, second), key=shapely.area)
    if (smaller & larger).area > _REDUNDANT * smaller.area and larger.buffer(3 * _SEAM_TOLERANCE).covers(
        smaller
    ):
        return larger
    union = max(outlines.polygons_in(smaller | larger), key=shapely.area)
    return outlines.with_holes_over(union, min_hole).simplify(_SEAM_TOLERANCE)
