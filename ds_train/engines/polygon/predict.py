"""Predict the buildings or roads of tiles, and write those of a dataset."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from shapely import Geometry, LineString
from torch import Tensor

from data_tools.geo import outlines
from ds_train.engines.polygon import coco
from ds_train.engines.polygon.data import Prediction, Tile
from ds_train.engines.polygon.model import PolygonNet
from ds_train.engines.polygon.sequences import Coding


def find_shapes(
    model: PolygonNet, features: Tensor, sizes: Iterable[Sequence[int]], min_area: float
) -> list[list[Geometry]]:
    """Predict each tile's lines, or its valid polygons with their holes.

    Args:
        features: [batch, patches, width], from the model's encoder.
        sizes: Each tile's width and height before it was resized, to which the shapes are scaled.
        min_area: Polygons of at most this area, in the model's pixels, are discarded.
    """
    found = []
    for rings, size in zip(model.trace(features), sizes, strict=True):
        scale = np.divide(size, model.coding.size)
        found.append(_shapes_of([ring * scale for ring in rings], model.coding, min_area * scale.prod()))
    return found


def predict_tiles(
    model: PolygonNet, features: Tensor, tiles: Sequence[Tile], min_area: float
) -> list[Prediction]:
    """Predict the shapes of a dataset's tiles from their encoded pixels, and pair them with the true ones."""
    found = find_shapes(model, features, (tile.size for tile in tiles), min_area)
    true = [
        [shape for rings in tile.instances for shape in _shapes_of(rings, model.coding)] for tile in tiles
    ]
    return list(map(Prediction, tiles, found, true))


def _shapes_of(rings: Sequence[outlines.Ring], coding: Coding, min_area: float = 0) -> list[Geometry]:
    """Make an open line of each ring, or else assemble the rings into polygons."""
    if coding.has_lines:
        return [line for line in map(LineString, rings) if line.length]
    return outlines.assembled(rings, min_area)


def write_tiles(predictions: Sequence[Prediction], coding: Coding, folder: Path) -> None:
    """Write tiles' true and predicted shapes in pixels: polygons in COCO's formats, and lines as GeoJSON."""
    if not coding.has_lines:
        truth, results = coco.truth_and_results(predictions)
        (folder / "truth.json").write_text(json.dumps(truth))
        (folder / "results.json").write_text(json.dumps(results))
        return
    for name, side in (("truth", "true"), ("results", "predicted")):
        features = [
            geojson_feature(line, {"image_id": prediction.tile.row, "source": prediction.tile.name})
            for prediction in predictions
            for line in getattr(prediction, side)
        ]
        (folder / f"{name}.geojson").write_text(
            json.dumps({"type": "FeatureCollection", "features": features})
        )


def geojson_feature(shape: Geometry, properties: dict[str, Any]) -> dict[str, Any]:
    """Describe a shape as a GeoJSON feature."""
    return {"type": "Feature", "properties": properties, "geometry": shape.__geo_interface__}
