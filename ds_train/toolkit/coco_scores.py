"""Masks and average precision, by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_tools.media import rle

Json = dict[str, Any]
_STATISTICS = {"ap": 0, "ap50": 1, "ap75": 2, "ar": 8}


def filled(rings: Sequence[Sequence[float]], shape: tuple[int, int]) -> np.ndarray:
    """bool [height, width]: the union of the rings, each of x and y in turn."""
    # pycocotools walks along every edge, so a stray corner could take all memory.
    reach = 4 * max(shape)
    polygons = [np.clip(ring, -reach, reach).tolist() for ring in rings if len(ring) >= 6]
    if not polygons:
        return np.zeros(shape, bool)
    merged = coco_mask.merge(coco_mask.frPyObjects(polygons, *shape))
    return rle.decode({"size": list(shape), "counts": merged["counts"].decode()})


def mask_precision(truth: Json, results: Sequence[Json]) -> dict[str, float]:
    """AP and AR, as shares. There are none without any true object."""
    if not truth["annotations"] or not results:
        return dict.fromkeys(_STATISTICS if truth["annotations"] else (), 0.0)
    with redirect_stdout(io.StringIO()):
        known = COCO()
        known.dataset = truth
        known.createIndex()
        evaluator = COCOeval(known, known.loadRes(list(map(dict, results))), "segm")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return {name: float(evaluator.stats[at]) for name, at in _STATISTICS.items()}
