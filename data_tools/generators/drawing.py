"""What the generators share: numbered records, colours, a blotchy background and smooth edges."""

import io
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from data_tools.shards.record import Entry, Record, Source

COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 190, 60),
    "blue": (50, 80, 230),
    "yellow": (235, 225, 50),
    "cyan": (50, 215, 220),
    "purple": (170, 60, 210),
    "orange": (240, 140, 30),
    "white": (235, 235, 235),
}
SUPERSAMPLING = 2


def numbered_source(
    make: Callable[[str], Record], split: str, count: int, seed: int, *, record_bytes: int, **attributes: Any
) -> Source[str]:
    """Return a source of `count` records, each of which `make` draws from a name such as `val-0-000007`.

    `record_bytes` is a record's rough size, and `attributes` go into the manifest.
    """
    names = (f"{split}-{seed}-{number:06d}" for number in range(count))
    return Source(lambda _: (Entry(name, name, name, record_bytes) for name in names), make, attributes)


def shade(colour: str, rng: random.Random) -> tuple[int, ...]:
    """Return a random RGB shade of a named colour."""
    return tuple(channel + rng.randint(-15, 15) for channel in COLOURS[colour])


def ground(width: int, height: int, rng: random.Random) -> Image.Image:
    """Draw a blotchy background, `SUPERSAMPLING` times as large as the image that `jpeg` makes of it."""
    blotches = np.array([rng.randint(20, 80) for _ in range(4 * 5 * 3)], np.uint8).reshape(4, 5, 3)
    size = (width * SUPERSAMPLING, height * SUPERSAMPLING)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BILINEAR)


def jpeg(drawing: Image.Image) -> bytes:
    """Shrink a supersampled drawing, which smooths its edges, and encode it as a JPEG."""
    encoded = io.BytesIO()
    drawing.reduce(SUPERSAMPLING).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()
