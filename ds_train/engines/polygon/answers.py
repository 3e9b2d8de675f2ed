"""What the model makes of a dataset's tiles: their scores, COCO files and previews."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from shapely import Polygon
from torch import Tensor

from data_tools.geo import outlines
from ds_train.engines.polygon import coco, overlays
from ds_train.engines.polygon.data import Tile
from ds_train.engines.polygon.model import PolygonNet
from ds_train.task import Batch
from ds_train.toolkit.coco_scores import Json, mask_precision

_PREVIEW_SIDE = 224


def find_buildings(
    model: PolygonNet, pixels: Tensor, sizes: Iterable[Sequence[int]], min_area: float
) -> list[list[Polygon]]:
    """For each tile, in the pixels of its own width and height. `min_area` is in the model's pixels."""
    found = []
    for rings, size in zip(model.trace(pixels), sizes, strict=True):
        scale = np.divide(size, model.coding.size)
        found.append(outlines.assembled((ring * scale for ring in rings), min_area * scale.prod()))
    return found


class Answer(NamedTuple):
    tile: Tile
    found: list[Polygon]
    true: list[Polygon]


def answers(model: PolygonNet, min_area: float, batch: Batch) -> list[Answer]:
    found = find_buildings(model, batch["pixels"], (tile.size for tile in batch["tiles"]), min_area)
    return [
        Answer(tile, buildings, [one for rings in tile.buildings for one in outlines.assembled(rings)])
        for tile, buildings in zip(batch["tiles"], found, strict=True)
    ]


def coco_files(answered: Sequence[Answer]) -> tuple[Json, list[Json]]:
    """The truth and the results. An image's id is its row."""
    images = [
        {"id": tile.row, "source": tile.name, "width": tile.size[0], "height": tile.size[1]}
        for tile, _, _ in answered
    ]
    true = [coco.result(one, answer.tile.row) for answer in answered for one in answer.true]
    annotations = [one | {"id": number, "iscrowd": 0} for number, one in enumerate(true, 1)]
    results = [coco.result(one, answer.tile.row) for answer in answered for one in answer.found]
    return {"info": {}, "categories": [coco.CATEGORY], "images": images, "annotations": annotations}, results


def summary(answered: Sequence[Answer], measured: Iterable[dict[str, list[float]]]) -> dict[str, float]:
    joined: dict[str, list[float]] = defaultdict(list)
    for name, values in (pair for one in measured for pair in one.items()):
        joined[name] += values
    means = {name: float(np.mean(values)) for name, values in joined.items() if values}
    # The original's IoU has no value until something is predicted, and a best checkpoint needs one.
    return {"iou": 0.0} | means | mask_precision(*coco_files(answered))


def previews(answered: Sequence[Answer], pixels: Tensor) -> dict[str, np.ndarray]:
    def drawn(tile: Tile, picture: np.ndarray, buildings: list[Polygon], colour: str) -> np.ndarray:
        image = Image.fromarray(picture).resize((_PREVIEW_SIDE, _PREVIEW_SIDE))
        overlays.draw(image, buildings, tile.size, colour)
        return np.asarray(image)

    pairs = list(zip(answered, pixels.cpu().numpy(), strict=True))
    return {
        "true": np.stack([drawn(one.tile, picture, one.true, overlays.TRUE) for one, picture in pairs]),
        "predicted": np.stack(
            [drawn(one.tile, picture, one.found, overlays.FOUND) for one, picture in pairs]
        ),
    }
