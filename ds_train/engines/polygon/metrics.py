"""Score buildings by IoU, corner counts, PoLiS and angle error, and roads by the overlap of thick lines."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
import shapely
from PIL import Image, ImageDraw
from shapely import LineString, Polygon

from data_tools.geo import lines
from data_tools.geo.outlines import Ring, polygons_in, rings_of
from ds_train.engines.polygon import coco

# The thickness in pixels of the outlines and roads that the topology metrics compare.
_LINE_WIDTH = 5
# PoLiS compares two buildings only if their bounding boxes have a higher IoU.
_MIN_BOX_IOU = 0.5
# The angle error cuts outlines into pieces of this many pixels, and projects each onto the truth.
_PIECE_LENGTH = 2
# A piece is ignored if its projection is longer or shorter by this factor.
_MAX_STRETCH = 2

Buildings = Sequence[Polygon]


def tile_metrics(
    predicted: Buildings, true: Buildings, size: tuple[int, int], *, as_original: bool
) -> dict[str, list[float]]:
    """Score one tile's predicted buildings against its true ones.

    Args:
        size: The tile's width and height.
        as_original: Whether to use Pix2Poly's definitions, for comparison with published figures. They fill
            holes, count closing points as corners, and skip tiles in which nothing is predicted.

    Returns:
        For each metric, the values to average over the dataset: usually one, or none if it does not apply.
    """
    if as_original:
        if not predicted:
            return {}
        predicted = list(map(Polygon, _all_rings(predicted)))
        true = list(map(Polygon, _all_rings(true)))
    # The original counts a ring's closing point twice in a prediction, and once in the truth.
    closings = (2, 1) if as_original else (0, 0)
    predicted_corners = sum(len(ring) + closings[0] for ring in _all_rings(predicted))
    true_corners = sum(len(ring) + closings[1] for ring in _all_rings(true))
    iou = _iou(coco.mask_of(predicted, size), coco.mask_of(true, size))
    distances = _polis(predicted, true, closings)
    has_polis = any(distances) if as_original else bool(distances)  # The original skips a perfect tile.
    return {
        "iou": [iou],
        "c_iou": [
            iou * (1 - abs(predicted_corners - true_corners) / max(1, predicted_corners + true_corners))
        ],
        "n_ratio": [predicted_corners / true_corners] if true_corners else [],
        **_topology(_outline_mask(predicted, size), _outline_mask(true, size)),
        "polis": [float(np.mean(distances))] if has_polis else [],
        "angle_error": _angle_errors(predicted, true),
    }


def road_metrics(
    predicted: Sequence[LineString], true: Sequence[LineString], size: tuple[int, int], *, as_original: bool
) -> dict[str, list[float]]:
    """Score one tile's predicted roads against its true ones. The arguments are those of `tile_metrics`."""
    if as_original and not predicted:
        return {}
    return _topology(lines.mask_of(predicted, size, _LINE_WIDTH), lines.mask_of(true, size, _LINE_WIDTH))


def dataset_metrics(by_tile: Iterable[dict[str, list[float]]]) -> dict[str, float]:
    """Average the tiles' metrics. Their order changes no bit."""
    joined: dict[str, list[float]] = defaultdict(list)
    for metrics in by_tile:
        for name, values in metrics.items():
            joined[name] += values
    return {name: fmean(values) for name, values in joined.items() if values}


def _topology(predicted: np.ndarray, true: np.ndarray) -> dict[str, list[float]]:
    """Compare two boolean masks of thick lines."""
    iou = _iou(predicted, true)
    return {
        "topology/iou": [iou],
        "topology/f1": [2 * iou / (1 + iou)],
        "topology/accuracy": [float((predicted == true).mean())],
    }


def _all_rings(buildings: Buildings) -> list[Ring]:
    return [ring for building in buildings for ring in rings_of(building)]


def _iou(first: np.ndarray, second: np.ndarray) -> float:
    union = np.count_nonzero(first | second)
    return np.count_nonzero(first & second) / union if union else 1.0


def _outline_mask(buildings: Buildings, size: tuple[int, int]) -> np.ndarray:
    """Draw the buildings' outlines as thick lines in a boolean mask."""
    canvas = Image.new("1", size)
    for ring in _all_rings(buildings):
        # Going on past the first corner rounds that one too.
        ImageDraw.Draw(canvas).line(np.r_[ring, ring[:2]].round().ravel().tolist(), 1, _LINE_WIDTH, "curve")
    return np.asarray(canvas)


def _polis(predicted: Buildings, true: Buildings, closings: tuple[int, int]) -> list[float]:
    """Return the PoLiS distance of each true building that a prediction's bounding box matches."""
    distances = []
    boxes = shapely.envelope(predicted)
    for building in true if predicted else ():
        intersections = shapely.area(boxes & building.envelope)
        ious = intersections / (shapely.area(boxes) + building.envelope.area - intersections)
        if ious.max() > _MIN_BOX_IOU:
            match = predicted[ious.argmax()]
            distances.append(
                (
                    _mean_corner_distance(match, building, closings[0])
                    + _mean_corner_distance(building, match, closings[1])
                )
                / 2
            )
    return distances


def _mean_corner_distance(building: Polygon, other: Polygon, closings: int) -> float:
    """Return the mean distance from a building's corners to another's boundary.

    Each of the `closings` repeats the first corner, except that the last one adds only to the divisor.
    """
    lengths = shapely.distance(shapely.points(np.concatenate(rings_of(building))), other.boundary)
    return float(lengths.sum() + max(0, closings - 1) * lengths[0]) / (len(lengths) + closings)


def _angle_errors(predicted: Buildings, true: Buildings) -> list[float]:
    """Return the largest angle to the truth, in degrees, of each prediction that lies mostly on it."""
    truth = shapely.union_all(true)
    errors = []
    for building in polygons_in(shapely.union_all(predicted)):
        if (building & truth).area > building.area / 2:
            angles = np.concatenate([_angles(ring, truth.boundary) for ring in rings_of(building)])
            errors += [float(angles.max())] if len(angles) else []
    return errors


def _angles(ring: Ring, boundary: shapely.Geometry) -> np.ndarray:
    """Return the angle in degrees between each short piece of a ring and its projection onto `boundary`."""
    edges = zip(ring, np.roll(ring, -1, axis=0), strict=True)
    points = np.concatenate(
        [
            np.linspace(start, end, max(1, round(np.hypot(*(end - start)) / _PIECE_LENGTH)), endpoint=False)
            for start, end in edges
        ]
    )
    nearest = shapely.get_coordinates(shapely.shortest_line(shapely.points(points), boundary))[1::2]
    # As complex numbers, two pieces have a ratio whose argument is the angle between them.
    pieces, projected = ((np.roll(path, -1, axis=0) - path) @ (1, 1j) for path in (points, nearest))
    kept = (abs(projected) * _MAX_STRETCH > abs(pieces)) & (abs(projected) < _MAX_STRETCH * abs(pieces))
    ratios = projected[kept] / pieces[kept]
    return np.degrees(np.arctan2(abs(ratios.imag), abs(ratios.real)))
