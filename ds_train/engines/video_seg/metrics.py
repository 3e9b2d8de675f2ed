"""DAVIS's region and boundary measures (Perazzi et al. 2016), for one frame."""

import math

import numpy as np
from scipy.spatial import KDTree

_TOLERANCE = 0.008


def region_similarity(found: np.ndarray, true: np.ndarray) -> float:
    """J."""
    union = np.count_nonzero(found | true)
    return np.count_nonzero(found & true) / union if union else 1.0


def boundary_accuracy(found: np.ndarray, true: np.ndarray) -> float:
    """F. Looking up nearest neighbours equals dilating by a disc, and is quicker."""
    ours, theirs = _boundary(found), _boundary(true)
    if not len(ours) or not len(theirs):
        return float(len(ours) == len(theirs))
    radius = math.ceil(_TOLERANCE * math.hypot(*true.shape)) + 1e-6
    precision, recall = (
        float(np.isfinite(KDTree(others).query(points, distance_upper_bound=radius)[0]).mean())
        for points, others in ((ours, theirs), (theirs, ours))
    )
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    """The pixels that differ from a right, lower or lower-right neighbour."""
    around = np.pad(mask, (0, 1), "edge")
    differs = (mask != around[:-1, 1:]) | (mask != around[1:, :-1]) | (mask != around[1:, 1:])
    return np.column_stack(np.divmod(np.flatnonzero(differs), mask.shape[1]))
