"""Measures of one picture's predicted buildings against its true ones."""

from collections.abc import Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw
from shapely import Polygon

from data_tools.geo.outlines import Ring, polygons_in, rings_of
from ds_train.engines.polygon import coco

_LINE_WIDTH, _LEAST_BOX_IOU, _PIECE_LENGTH, _MOST_STRETCH = 5, 0.5, 2, 2
Buildings = Sequence[Polygon]


def measures(
    found: Buildings, true: Buildings, size: tuple[int, int], as_original: bool
) -> dict[str, list[float]]:
    """Values to average: mostly one for the picture, or none where a measure does not apply to it."""
    if as_original:
        if not found:
            return {}
        found, true = ([Polygon(ring) for one in side for ring in rings_of(one)] for side in (found, true))
    # The original counts a closing point once in the truth, and twice in a prediction.
    closings = (2, 1) if as_original else (0, 0)
    ours, theirs = (
        sum(len(ring) + extra for one in side for ring in rings_of(one))
        for side, extra in zip((found, true), closings, strict=True)
    )
    iou = _iou(coco.mask_of(found, size), coco.mask_of(true, size))
    lines = (_lines(found, size), _lines(true, size))
    distances = _polis(found, true, closings)
    return {
        "iou": [iou],
        "c_iou": [iou * (1 - abs(ours - theirs) / max(1, ours + theirs))],
        "n_ratio": [ours / theirs] if theirs else [],
        "topology/iou": [line_iou := _iou(*lines)],
        "topology/f1": [2 * line_iou / (1 + line_iou)],
        "topology/accuracy": [float(np.equal(*lines).mean())],
        "polis": [float(np.mean(distances))] if distances and (any(distances) or not as_original) else [],
        "angle_error": _angle_errors(found, true),
    }


def _iou(first: np.ndarray, second: np.ndarray) -> float:
    union = np.count_nonzero(first | second)
    return np.count_nonzero(first & second) / union if union else 1.0


def _lines(buildings: Buildings, size: tuple[int, int]) -> np.ndarray:
    canvas = Image.new("1", size)
    for ring in (ring for building in buildings for ring in rings_of(building)):
        # Going on past the first corner rounds that one too.
        ImageDraw.Draw(canvas).line(np.r_[ring, ring[:2]].round().ravel().tolist(), 1, _LINE_WIDTH, "curve")
    return np.asarray(canvas)


def _polis(found: Buildings, true: Buildings, closings: tuple[int, int]) -> list[float]:
    """For each true building that a prediction's box matches."""
    distances, boxes = [], shapely.envelope(found)
    for building in true if found else ():
        shared = shapely.area(boxes & building.envelope)
        ious = shared / (shapely.area(boxes) + building.envelope.area - shared)
        if ious.max() > _LEAST_BOX_IOU:
            match = found[ious.argmax()]
            distances.append(
                (_distance(match, building, closings[0]) + _distance(building, match, closings[1])) / 2
            )
    return distances


def _distance(building: Polygon, other: Polygon, closings: int) -> float:
    """The mean from its corners to the other's boundary. The last closing point is only in the divisor."""
    lengths = shapely.distance(shapely.points(np.concatenate(rings_of(building))), other.boundary)
    return float(lengths.sum() + max(0, closings - 1) * lengths[0]) / (len(lengths) + closings)


def _angle_errors(found: Buildings, true: Buildings) -> list[float]:
    """For each prediction that lies mostly on the truth, the largest angle to it, in degrees."""
    truth, errors = shapely.union_all(true), []
    for building in polygons_in(shapely.union_all(found)):
        if (building & truth).area > building.area / 2:
            angles = np.concatenate([_angles(ring, truth.boundary) for ring in rings_of(building)])
            errors += [float(angles.max())] if len(angles) else []
    return errors


def _angles(ring: Ring, boundary: shapely.Geometry) -> np.ndarray:
    edges = zip(ring, np.roll(ring, -1, axis=0), strict=True)
    points = np.concatenate(
        [np.linspace(a, b, max(1, round(np.hypot(*b - a) / _PIECE_LENGTH)), endpoint=False) for a, b in edges]
    )
    nearest = shapely.get_coordinates(shapely.shortest_line(shapely.points(points), boundary))[1::2]
    pieces, projected = ((np.roll(one, -1, axis=0) - one) @ (1, 1j) for one in (points, nearest))
    kept = (abs(projected) * _MOST_STRETCH > abs(pieces)) & (abs(projected) < _MOST_STRETCH * abs(pieces))
    turns = projected[kept] / pieces[kept]
    return np.degrees(np.arctan2(abs(turns.imag), abs(turns.real)))
