"""Rasterize COCO polygons, and score masks by COCO's average precision. pycocotools does both."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_tools.media import rle

__all__ = ["Json", "mask_precision", "polygon_mask"]

# An object of COCO's JSON formats.
Json = dict[str, Any]
# The index of each metric in `COCOeval.stats`.
_STATISTICS = {"ap": 0, "ap50": 1, "ap75": 2, "ar": 8}


def polygon_mask(rings: Sequence[Sequence[float]], shape: tuple[int, int]) -> np.ndarray:
    """Rasterize polygons into one mask.

    Args:
        rings: Each polygon as x, y, x, y and so on, in pixels. One of under three corners is left out.
        shape: The mask's height and width.

    Returns:
        bool [height, width], the union of the polygons.
    """
    # pycocotools walks along every edge, so a stray corner could take all memory.
    reach = 4 * max(shape)
    polygons = [np.clip(ring, -reach, reach).tolist() for ring in rings if len(ring) >= 6]
    if not polygons:
        return np.zeros(shape, bool)
    merged = coco_mask.merge(coco_mask.frPyObjects(polygons, *shape))
    return rle.decode({"size": list(shape), "counts": merged["counts"].decode()})


def mask_precision(truth: Json, results: Sequence[Json]) -> dict[str, float]:
    """Compute COCO's average precision and recall of predicted masks.

    Args:
        truth: The true objects, as a COCO annotation file holds them.
        results: The predictions, as a COCO results file holds them.

    Returns:
        `ap`, `ap50`, `ap75` and `ar`, from 0 to 1, or nothing if there is no true object.
    """
    if not truth["annotations"]:
        return {}
    if not results:
        return dict.fromkeys(_STATISTICS, 0.0)
    with redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = truth
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(list(map(dict, results))), "segm")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return {name: float(evaluator.stats[index]) for name, index in _STATISTICS.items()}
