"""What the generators' pictures share: colours, a blotchy ground, and smooth edges."""

import io
import random

import numpy as np
from PIL import Image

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


def shade(colour: str, rng: random.Random) -> tuple[int, ...]:
    return tuple(channel + rng.randint(-15, 15) for channel in COLOURS[colour])


def ground(width: int, height: int, rng: random.Random) -> Image.Image:
    """It is SUPERSAMPLING times as large as the picture that `jpeg` makes of it."""
    blotches = np.array([rng.randint(20, 80) for _ in range(4 * 5 * 3)], np.uint8).reshape(4, 5, 3)
    size = (width * SUPERSAMPLING, height * SUPERSAMPLING)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BILINEAR)


def jpeg(drawing: Image.Image) -> bytes:
    encoded = io.BytesIO()
    drawing.reduce(SUPERSAMPLING).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()
