"""Join the lines that overlapping windows have found into one road network."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np
import shapely
from shapely import Geometry, LineString, Point, Polygon
from shapely.ops import nearest_points, substring

from data_tools.geo import lines
from ds_train.engines.polygon.mosaic import WindowResult

# In the model's pixels: lines that come this close are one road, or meet at a junction.
_REACH = 4.0
# How far a line may move when the points along a seam are removed.
_SEAM_TOLERANCE = 1.0


def merge_windows(results: Iterable[WindowResult], scale: float) -> list[LineString]:
    """Return the roads of overlapping windows, which must come row by row.

    A road that two windows see is kept once. Lines run from junction to junction, where they share a point.

    Args:
        scale: The raster's pixels in one of the model's.
    """
    reach = _REACH * scale
    finished: list[LineString] = []
    # The lines that a later window may reach.
    waiting = np.empty(0, object)
    for top, row in groupby(results, lambda result: result.window.bounds[1]):
        is_done = shapely.bounds(waiting)[:, 3] < top - reach
        finished += waiting[is_done].tolist()
        waiting = waiting[~is_done]
        for window, found in row:
            is_near = shapely.dwithin(waiting, window, reach)
            near = waiting[is_near].tolist()
            for line in sorted(found, key=lambda line: -line.length):
                _add_line(near, line, window, reach)
            waiting = np.append(waiting[~is_near], near)
    return [line.simplify(_SEAM_TOLERANCE * scale) for line in lines.joined([*finished, *waiting])]


def _add_line(known: list[LineString], line: LineString, window: Polygon, reach: float) -> None:
    """Add to `known` the pieces of a line that are out of its reach, attached to it where they were cut."""
    earlier = shapely.MultiLineString(known)
    added = []
    for piece in lines.joined(lines.lines_in(line - earlier.buffer(reach))):
        points = shapely.get_coordinates(piece)
        cuts = [end for end in (0, -1) if shapely.dwithin(earlier, Point(points[end]), 1.01 * reach)]
        continues = any(_end_near(known, Point(points[end]), reach) for end in cuts)
        at_edge = shapely.dwithin(window.exterior, piece, reach / 4)
        if cuts and (at_edge or not continues) and earlier.buffer(2 * reach).covers(piece):
            continue  # The same road seen a little to one side, or a stub that the next window sees better.
        for end in cuts:
            points[end] = _attach(known, line, Point(points[end]), reach).coords[0]
        added += lines.lines_in(LineString(points))
    known += added


def _attach(known: list[LineString], line: LineString, cut: Point, reach: float) -> Point:
    """Return where a line that was cut at `cut` joins the known ones. One is split there, if need be."""
    index = int(shapely.distance(known, cut).argmin())
    other = known[index]
    # At a sharp fork the cut is far from the junction, so look further along the line.
    meeting = nearest_points(other, line & cut.buffer(3 * reach))[0]
    end = _end_near(known, cut, reach) or _end_near(known, meeting, reach)
    if end:
        return end
    along = other.project(meeting)
    known[index : index + 1] = [substring(other, 0, along), substring(other, along, other.length)]
    return shapely.get_point(known[index], -1)


def _end_near(known: list[LineString], point: Point, reach: float) -> Geometry | None:
    """Return the nearest end of a known line, if it is within reach of a point."""
    ends = np.append(shapely.get_point(known, 0), shapely.get_point(known, -1))
    distances = shapely.distance(ends, point)
    return ends[distances.argmin()] if distances.min() <= 1.1 * reach else None
