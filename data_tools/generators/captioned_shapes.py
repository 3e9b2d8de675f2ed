"""Generate images of a large shape and a small one, with a caption. The large shape is the class."""

import itertools
import random

from PIL import ImageDraw

from data_tools.generators import drawing
from data_tools.generators.labelled_shapes import OUTLINES, draw_shape
from data_tools.shards.record import Record, Source

SIZE = 64
CLASSES = sorted(" ".join(words) for words in itertools.product(drawing.COLOURS, OUTLINES))
# Where the large shape lies, seen from the small one.
_PLACES = {"above": (0, -1), "below": (0, 1), "left of": (-1, 0), "right of": (1, 0)}
# As on the web, some captions say little.
_SHORT_CAPTIONS = 0.15


def source(split: str, count: int, seed: int) -> Source[str]:
    """Return a source of `count` captioned images."""
    return drawing.numbered_source(make_picture, split, count, seed, record_bytes=3072, classes=CLASSES)


def make_picture(name: str) -> Record:
    """Draw two random shapes, and describe them, as in "a large red disc above a small blue cross"."""
    rng = random.Random(name)
    large = rng.choice(CLASSES)
    small = rng.choice(CLASSES)
    place = rng.choice(list(_PLACES))
    image = drawing.ground(SIZE, SIZE, rng)
    # Each shape's radius, and how far it lies from the centre towards `place`, as shares of the width.
    for shape, radius, distance in ((large, 0.21, 0.19), (small, 0.13, -0.27)):
        colour, outline = shape.split()
        x, y = (image.width * (0.5 + distance * step + rng.uniform(-0.06, 0.06)) for step in _PLACES[place])
        size = image.width * radius * rng.uniform(0.9, 1.1)
        draw_shape(ImageDraw.Draw(image), outline, (x, y), size, drawing.shade(colour, rng), rng)

    is_short = rng.random() < _SHORT_CAPTIONS
    caption = f"a large {large}" if is_short else f"a large {large} {place} a small {small}"
    fields = {"id": name, "caption": caption, "class": large, "label": CLASSES.index(large)}
    return Record(fields, [("jpg", drawing.jpeg(image))])
