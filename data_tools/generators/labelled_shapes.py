"""Generate images of one shape each, to classify. Neither colour nor outline alone gives the class."""

import math
import random

from PIL import ImageDraw

from data_tools.generators import drawing
from data_tools.shards.record import Record, Source

SIZE = 64
CLASSES = [
    "blue cross",
    "blue ring",
    "green ring",
    "green triangle",
    "red cross",
    "red disc",
    "yellow disc",
    "yellow triangle",
]
OUTLINES = ("cross", "disc", "ring", "triangle")
_ARM = 0.32
# Corners around the origin, for a radius of 1.
_POLYGONS = {
    "triangle": [(0, -1.1), (1.05, 0.8), (-1.05, 0.8)],
    "cross": [
        (x * cos - y * sin, x * sin + y * cos)
        for cos, sin in ((1, 0), (0, 1), (-1, 0), (0, -1))
        for x, y in ((1, -_ARM), (1, _ARM), (_ARM, _ARM))
    ],
}


def source(split: str, count: int, seed: int) -> Source[str]:
    """Return a source of `count` labelled images."""
    return drawing.numbered_source(make_picture, split, count, seed, record_bytes=3072, classes=CLASSES)


def make_picture(name: str) -> Record:
    """Draw a shape of a random class, place, size and tilt."""
    rng = random.Random(name)
    label = rng.randrange(len(CLASSES))
    colour, outline = CLASSES[label].split()
    image = drawing.ground(SIZE, SIZE, rng)
    fill = drawing.shade(colour, rng)
    radius = rng.uniform(0.18, 0.32) * image.width
    x, y = (rng.uniform(1.2 * radius, image.width - 1.2 * radius) for _ in "xy")
    draw_shape(ImageDraw.Draw(image), outline, (x, y), radius, fill, rng)
    return Record({"id": name, "class": CLASSES[label], "label": label}, [("jpg", drawing.jpeg(image))])


def draw_shape(
    pen: ImageDraw.ImageDraw,
    outline: str,
    centre: tuple[float, float],
    radius: float,
    fill: tuple[int, ...],
    rng: random.Random,
) -> None:
    """Draw one of `OUTLINES`, with a slight random tilt."""
    x, y = centre
    if outline in _POLYGONS:
        tilt = rng.uniform(-0.25, 0.25)
        cos, sin = radius * math.cos(tilt), radius * math.sin(tilt)
        pen.polygon([(x + a * cos - b * sin, y + a * sin + b * cos) for a, b in _POLYGONS[outline]], fill)
    else:
        pen.circle(
            (x, y), radius, fill=fill if outline == "disc" else None, outline=fill, width=round(0.4 * radius)
        )
