"""Generate aerial tiles of one to four rectangular or L-shaped buildings, with their outlines."""

import math
import random

import numpy as np
from PIL import Image, ImageDraw

from data_tools.generators import drawing
from data_tools.generators.drawing import SUPERSAMPLING
from data_tools.media.labels import box_around
from data_tools.shards.record import Record, Source

SIZE = 96
ROOFS = ((190, 90, 65), (165, 165, 170), (215, 205, 185), (110, 135, 175), (150, 115, 85))
# The standard deviation of the image's noise.
_GRAIN = 14
# The least distance between the circles that hold two buildings.
_GAP = 2


def source(split: str, count: int, seed: int) -> Source[str]:
    """Return a source of `count` tiles."""
    return drawing.numbered_source(make_tile, split, count, seed, record_bytes=6144, classes=["building"])


def make_tile(name: str) -> Record:
    """Draw one tile, with a COCO instance for each building."""
    rng = random.Random(name)
    canvas = drawing.ground(SIZE, SIZE, rng)
    rings = [_outline(centre, radius, rng) for centre, radius in _plots(rng)]
    for ring in rings:
        roof = tuple(channel + rng.randint(-25, 25) for channel in rng.choice(ROOFS))
        # Pillow puts whole numbers at the centres of pixels.
        ImageDraw.Draw(canvas).polygon((ring * SUPERSAMPLING - 0.5).round().ravel().tolist(), fill=roof)
    image = with_grain(canvas, rng)
    instances = [
        {
            "segmentation": [ring.ravel().tolist()],
            "bbox": box_around(ring),
            "category": "building",
            "label": 0,
        }
        for ring in rings
    ]
    return Record(
        {"id": name, "width": SIZE, "height": SIZE, "instances": instances}, [("jpg", drawing.jpeg(image))]
    )


def with_grain(canvas: Image.Image, rng: random.Random) -> Image.Image:
    """Add a coarse noise to a drawing."""
    grain = np.random.default_rng(rng.getrandbits(64)).normal(0, _GRAIN, (SIZE // 2, SIZE // 2))
    texture = np.asarray(Image.fromarray(grain.astype(np.float32)).resize(canvas.size))[..., None]
    return Image.fromarray((np.asarray(canvas) + texture).clip(0, 255).astype(np.uint8))


def _plots(rng: random.Random) -> list[tuple[np.ndarray, float]]:
    """Choose one to four circles that do not meet, as centre and radius."""
    count = rng.randint(1, 4)
    while True:
        plots: list[tuple[np.ndarray, float]] = []
        for _ in range(10 * count):
            radius = rng.uniform(14, 26)
            centre = np.array([rng.uniform(radius, SIZE - radius) for _ in "xy"])
            if all(math.dist(centre, other) > radius + reach + _GAP for other, reach in plots):
                plots.append((centre, radius))
            if len(plots) == count:
                return plots


def _outline(centre: np.ndarray, radius: float, rng: random.Random) -> np.ndarray:
    """Draw a building's corners inside a circle. The ring starts at any corner, and runs either way round."""
    corners = [(-1.0, -1.0), (1, -1), (1, 1), (-1, 1)]
    if rng.random() < 0.5:
        x, y = rng.uniform(-0.15, 0.25), rng.uniform(-0.15, 0.25)
        corners[2:3] = [(1, y), (x, y), (x, 1)]
    diagonal = rng.uniform(0.5, math.pi / 2 - 0.5)
    angle = rng.uniform(0, math.tau)
    turn = np.array([(math.cos(angle), math.sin(angle)), (-math.sin(angle), math.cos(angle))])
    ring = centre + radius * np.array(corners) * (math.cos(diagonal), math.sin(diagonal)) @ turn
    return np.roll(ring, rng.randrange(len(ring)), axis=0)[:: rng.choice((1, -1))].round(2)
