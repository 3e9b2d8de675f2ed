"""Clip, join and rasterize open lines, such as the centre lines of roads."""

from collections.abc import Iterable, Sequence

import numpy as np
import shapely
from shapely import Geometry, LineString

from data_tools.geo.outlines import data_region

# In pixels: a stretch of road must be longer than this. Shorter ones come of overshooting a junction.
_MIN_LENGTH = 2
# A pixel's centre, moved a little so that a line along pixel edges covers its width exactly.
_CENTRE = 0.501


def without_repeats(points: np.ndarray) -> np.ndarray:
    """Drop each of the points [points, 2] that repeats the one before it. A loop keeps both its ends."""
    return points[np.diff(points, axis=0, prepend=np.nan).any(axis=1)]


def lines_in(geometry: Geometry) -> list[LineString]:
    """Return the parts of a geometry that are lines with a length."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return [part for part in parts if isinstance(part, LineString) and part.length > 0]


def joined(lines: Sequence[LineString]) -> list[LineString]:
    """Join lines wherever exactly two of them end at one point."""
    return lines_in(shapely.line_merge(shapely.MultiLineString(list(lines))))


def stretches(lines: Sequence[LineString]) -> list[LineString]:
    """Split a road network at its junctions and nowhere else, however its lines were drawn."""
    split = joined(lines_in(shapely.union_all(lines)))
    return joined([line for line in split if line.length > _MIN_LENGTH])


def clipped(lines: Iterable[LineString], valid: np.ndarray) -> list[LineString]:
    """Clip lines to where `valid`, a boolean [height, width] mask, has data. Tiny gaps are ignored."""
    region = data_region(valid)
    return [part for line in lines for part in lines_in(line if region.covers(line) else line & region)]


def mask_of(lines: Sequence[LineString], size: tuple[int, int], width: float) -> np.ndarray:
    """Mark the pixels whose centres are within half of `width` of a line, in an image of (width, height)."""
    band = shapely.MultiLineString(list(lines)).buffer(width / 2)
    return shapely.contains_xy(band, np.arange(size[0]) + _CENTRE, np.arange(size[1])[:, None] + _CENTRE)
