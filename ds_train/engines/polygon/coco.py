"""Buildings in COCO's formats."""

from collections.abc import Sequence

import numpy as np
from shapely import Polygon

from data_tools.geo.outlines import Ring, coco_shape, rings_of
from ds_train.toolkit.coco_scores import Json, filled

CATEGORY = {"id": 100, "name": "building"}


def result(building: Polygon, image: int) -> Json:
    return {"image_id": image, "category_id": CATEGORY["id"], "score": 1.0} | coco_shape(
        building, [_keyhole(building)]
    )


def mask_of(buildings: Sequence[Polygon], size: tuple[int, int]) -> np.ndarray:
    return filled([_keyhole(building).ravel().tolist() for building in buildings], (size[1], size[0]))


def _keyhole(building: Polygon) -> Ring:
    """One ring, which visits each hole along a slit. COCO would fill a hole that is a ring of its own."""
    outside, *holes = rings_of(building)
    return np.concatenate([outside, *(part for hole in holes for part in (outside[:1], hole, hole[:1]))])
