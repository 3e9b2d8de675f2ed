"""Outlines and their corners, drawn over a picture."""

from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw
from shapely import Polygon

from data_tools.geo.outlines import rings_of

TRUE, FOUND = "lime", "magenta"


def draw(image: Image.Image, buildings: Iterable[Polygon], size: tuple[int, int], colour: str) -> None:
    """The buildings lie in a picture of `size`, of which `image` is a resized copy."""
    pen = ImageDraw.Draw(image)
    for ring in (ring for building in buildings for ring in rings_of(building)):
        corners = (ring * np.divide(image.size, size) - 0.5).round()
        pen.line(np.r_[corners, corners[:1]].ravel().tolist(), colour)
        for x, y in corners.tolist():
            pen.rectangle((x - 1, y - 1, x + 1, y + 1), "yellow")
