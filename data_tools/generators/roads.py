"""Generate aerial tiles of a road with up to two side roads, among roofs, with the roads' centre lines."""

import math
import random

import numpy as np
from PIL import ImageDraw

from data_tools.generators import drawing
from data_tools.generators.buildings import ROOFS, SIZE, with_grain
from data_tools.generators.drawing import SUPERSAMPLING
from data_tools.media.labels import box_around
from data_tools.shards.record import Record, Source

# How far the main road turns at a bend, and a side road from a right angle, in radians.
_BEND = (0.35, 0.8)
_SLANT = 0.4


def source(split: str, count: int, seed: int) -> Source[str]:
    """Return a source of `count` tiles."""
    return drawing.numbered_source(
        make_tile, split, count, seed, record_bytes=6144, classes=["road"], shapes="lines"
    )


def make_tile(name: str) -> Record:
    """Draw one tile, with an instance for each stretch of road between junctions and the tile's edges."""
    rng = random.Random(name)
    canvas = drawing.ground(SIZE, SIZE, rng)
    pen = ImageDraw.Draw(canvas)
    for _ in range(rng.randint(0, 3)):
        circle = [SUPERSAMPLING * value for value in (*_point(0, rng), rng.uniform(6, 12))]
        pen.regular_polygon(circle, 4, rng.randrange(90), rng.choice(ROOFS))
    lines = _network(rng)
    grey = rng.randint(110, 190)
    width = round(SUPERSAMPLING * rng.uniform(4, 8))
    for line in lines:
        # Pillow puts whole numbers at the centres of pixels.
        points = (line * SUPERSAMPLING - 0.5).round().tolist()
        pen.line([tuple(point) for point in points], (grey,) * 3, width)
        for point in points:
            pen.circle(point, width / 2, (grey,) * 3)
    instances = [
        {"segmentation": [line.ravel().tolist()], "bbox": box_around(line), "category": "road", "label": 0}
        for line in lines
    ]
    fields = {"id": name, "width": SIZE, "height": SIZE, "instances": instances}
    return Record(fields, [("jpg", drawing.jpeg(with_grain(canvas, rng)))])


def _network(rng: random.Random) -> list[np.ndarray]:
    """Lay a road across the tile, which may bend at one point, where side roads may leave it.

    Returns:
        Each stretch's points as [points, 2], running either way.
    """
    centre = _point(20, rng)
    heading = rng.uniform(0, math.tau)
    bend = rng.choice((0, 0, -1, 1)) * rng.uniform(*_BEND)
    ahead = _edge_point(centre, heading + bend)
    behind = _edge_point(centre, heading + math.pi)
    sides = rng.sample((-1, 1), rng.randint(0, 2))
    if sides:
        angles = [heading + bend / 2 + side * math.pi / 2 + rng.uniform(-_SLANT, _SLANT) for side in sides]
        ends = [behind, ahead, *(_edge_point(centre, angle) for angle in angles)]
        lines = [[centre, end] for end in ends]
    else:
        lines = [[behind, centre, ahead] if bend else [behind, ahead]]
    return [np.array(line[:: rng.choice((1, -1))]).round(2) for line in lines]


def _point(margin: float, rng: random.Random) -> np.ndarray:
    """Draw a point that is at least `margin` from the tile's edges."""
    return np.array([rng.uniform(margin, SIZE - margin) for _ in "xy"])


def _edge_point(start: np.ndarray, angle: float) -> np.ndarray:
    """Return where a ray from `start` leaves the tile."""
    direction = np.array([math.cos(angle), math.sin(angle)])
    distances = np.where(direction > 0, SIZE - start, start) / abs(direction).clip(min=1e-9)
    return (start + distances.min() * direction).clip(0, SIZE)
