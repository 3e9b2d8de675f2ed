"""Describe buildings in COCO's formats."""

from collections.abc import Sequence

import numpy as np
from shapely import Polygon

from data_tools.geo.outlines import Ring, coco_shape, rings_of
from ds_train.engines.polygon.data import Prediction
from ds_train.toolkit.coco_scores import Json, polygon_mask

CATEGORY = {"id": 100, "name": "building"}


def result(building: Polygon, image_id: int) -> Json:
    """Describe one building as an entry of a COCO results file."""
    shape = coco_shape(building, [_keyhole(building)])
    return {"image_id": image_id, "category_id": CATEGORY["id"], "score": 1.0, **shape}


def truth_and_results(predictions: Sequence[Prediction]) -> tuple[Json, list[Json]]:
    """Return the contents of COCO's annotation and results files. An image's id is its tile's row."""
    images = [
        {"id": tile.row, "source": tile.name, "width": tile.size[0], "height": tile.size[1]}
        for tile, _, _ in predictions
    ]
    true = [result(building, tile.row) for tile, _, buildings in predictions for building in buildings]
    annotations = [entry | {"id": number, "iscrowd": 0} for number, entry in enumerate(true, 1)]
    results = [result(building, tile.row) for tile, buildings, _ in predictions for building in buildings]
    return {"info": {}, "categories": [CATEGORY], "images": images, "annotations": annotations}, results


def mask_of(buildings: Sequence[Polygon], size: tuple[int, int]) -> np.ndarray:
    """Rasterise buildings as pycocotools does, in an image of this (width, height)."""
    return polygon_mask([_keyhole(building).ravel().tolist() for building in buildings], (size[1], size[0]))


def _keyhole(building: Polygon) -> Ring:
    """Join a building's rings into one, which visits each hole along a slit.

    COCO would fill a hole that is a ring of its own.
    """
    outside, *holes = rings_of(building)
    return np.concatenate([outside, *(part for hole in holes for part in (outside[:1], hole, hole[:1]))])
