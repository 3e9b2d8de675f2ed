"""Draw polygons and lines, with their corners, over images."""

from collections.abc import Iterable, Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw
from shapely import Geometry, Polygon

from ds_train.engines.polygon.data import Prediction, Tile

PREDICTED_COLOUR = "magenta"
_TRUE_COLOUR = "lime"
_SIDE = 224


def draw_shapes(image: Image.Image, shapes: Iterable[Geometry], size: tuple[int, int], colour: str) -> None:
    """Draw polygons or lines on `image`, scaled from the (width, height) `size` of their own coordinates."""
    pen = ImageDraw.Draw(image)
    for path in shapely.get_parts(
        [shape.boundary if isinstance(shape, Polygon) else shape for shape in shapes]
    ):
        corners = (shapely.get_coordinates(path) * np.divide(image.size, size) - 0.5).round()
        pen.line(corners.ravel().tolist(), colour)
        for x, y in corners.tolist():
            pen.rectangle((x - 1, y - 1, x + 1, y + 1), "yellow")


def tile_previews(predictions: Sequence[Prediction], pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Draw the true and the predicted shapes on copies of uint8 tiles [batch, size, size, 3]."""
    pairs = list(zip(pixels, predictions, strict=True))
    true = [_overlay(image, tile, shapes, _TRUE_COLOUR) for image, (tile, _, shapes) in pairs]
    predicted = [_overlay(image, tile, shapes, PREDICTED_COLOUR) for image, (tile, shapes, _) in pairs]
    return {"true": np.stack(true), "predicted": np.stack(predicted)}


def _overlay(pixels: np.ndarray, tile: Tile, shapes: list[Geometry], colour: str) -> np.ndarray:
    image = Image.fromarray(pixels).resize((_SIDE, _SIDE))
    draw_shapes(image, shapes, tile.size, colour)
    return np.asarray(image)
