"""Draw buildings' outlines and corners over images."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw
from shapely import Polygon

from data_tools.geo.outlines import rings_of
from ds_train.engines.polygon.data import Prediction, Tile

PREDICTED_COLOUR = "magenta"
_TRUE_COLOUR = "lime"
_SIDE = 224


def draw_outlines(
    image: Image.Image, buildings: Iterable[Polygon], size: tuple[int, int], colour: str
) -> None:
    """Draw buildings on `image`, scaled from the (width, height) `size` of their own coordinates."""
    pen = ImageDraw.Draw(image)
    for ring in (ring for building in buildings for ring in rings_of(building)):
        corners = (ring * np.divide(image.size, size) - 0.5).round()
        pen.line(np.r_[corners, corners[:1]].ravel().tolist(), colour)
        for x, y in corners.tolist():
            pen.rectangle((x - 1, y - 1, x + 1, y + 1), "yellow")


def tile_previews(predictions: Sequence[Prediction], pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Draw the true and the predicted outlines on copies of uint8 tiles [batch, size, size, 3]."""
    pairs = list(zip(pixels, predictions, strict=True))
    true = [_overlay(image, tile, buildings, _TRUE_COLOUR) for image, (tile, _, buildings) in pairs]
    predicted = [_overlay(image, tile, buildings, PREDICTED_COLOUR) for image, (tile, buildings, _) in pairs]
    return {"true": np.stack(true), "predicted": np.stack(predicted)}


def _overlay(pixels: np.ndarray, tile: Tile, buildings: list[Polygon], colour: str) -> np.ndarray:
    image = Image.fromarray(pixels).resize((_SIDE, _SIDE))
    draw_outlines(image, buildings, tile.size, colour)
    return np.asarray(image)
