"""Generate textured stamps, pressed into three simulated touch sensors and photographed."""

import math
import random
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_tools.generators import drawing
from data_tools.media import pictures
from data_tools.shards.record import Encoded, Entry, Record, Source
from data_tools.sources.touch.moments import Moment, still_and_clip
from data_tools.sources.touch.segments import record_of
from data_tools.util import sensors

SIZE, FRAMES = 64, 5
TEXTURES = ["bumps", "grid", "pits", "ridges", "rings", "zigzags"]
_GRAINS = {"fine": 0.24, "medium": 0.36, "coarse": 0.54}
_SIZES = {"small": 0.5, "large": 0.8}
# How far a point is from the centre, in the stamp's own measure.
_OUTLINES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "disc": np.hypot,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) * 1.1,
    "diamond": lambda x, y: (abs(x) + abs(y)) * 0.8,
    "wide bar": lambda x, y: np.maximum(abs(x) * 0.7, abs(y) * 1.7),
    "tall bar": lambda x, y: np.maximum(abs(x) * 1.7, abs(y) * 0.7),
}
_Y, _X = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j].astype(np.float32)


class Sensor(NamedTuple):
    """How a simulated sensor looks: its gel's RGB colour, its lights, and whether it has marker dots."""

    gel: tuple[float, float, float]
    # The direction from which the red, green and blue lights shine, in degrees.
    lights: tuple[int, int, int]
    gain: float
    has_markers: bool


SENSORS = {
    sensors.GELSIGHT_MINI: Sensor(gel=(0.45, 0.55, 0.5), lights=(90, 210, 330), gain=1.0, has_markers=False),
    sensors.DIGIT: Sensor(gel=(0.3, 0.4, 0.6), lights=(0, 120, 240), gain=0.7, has_markers=False),
    sensors.DURAGEL: Sensor(gel=(0.55, 0.45, 0.35), lights=(200, 40, 290), gain=0.85, has_markers=True),
}


def source(split: str, count: int, seed: int) -> Source[tuple[str, str]]:
    """Return a source of `count` presses. Each stamp is pressed into every sensor in turn."""
    presses = islice(
        ((f"{split}-{seed}-{stamp:06d}", name) for stamp in range(count) for name in SENSORS), count
    )
    return Source(
        lambda _: (Entry("/".join(press), "/".join(press), press, 16_384) for press in presses),
        make_press,
        {"classes": TEXTURES, "sensors": sorted(SENSORS)},
    )


class Stamp:
    """An object to touch. Its texture, outline and colour follow from its name."""

    def __init__(self, item: str) -> None:
        rng = random.Random(item)
        self.texture, grain, size, self.outline = (
            rng.choice(list(kinds)) for kinds in (TEXTURES, _GRAINS, _SIZES, _OUTLINES)
        )
        self.period = _GRAINS[grain] * rng.uniform(0.9, 1.1)
        self.radius = _SIZES[size] * rng.uniform(0.9, 1.1)
        self.colour = np.array(drawing.shade(rng.choice(list(drawing.COLOURS)), rng)) / 255
        self.caption = f"a {size} {self.outline} with {grain} {self.texture}"

    def placed(self, rng: random.Random) -> tuple[np.ndarray, np.ndarray]:
        """Place the stamp at a random position and tilt.

        Returns:
            Its relief, and how far each pixel is inside its outline. Both are [SIZE, SIZE], from 0 to 1.
        """
        tilt = rng.uniform(-0.2, 0.2)
        x, y = _X - rng.uniform(-0.15, 0.15), _Y - rng.uniform(-0.15, 0.15)
        x, y = x * math.cos(tilt) - y * math.sin(tilt), x * math.sin(tilt) + y * math.cos(tilt)
        across, down = (np.cos(2 * math.pi * along / self.period) / 2 + 0.5 for along in (x, y))
        relief = {
            "bumps": (across * down) ** 2,
            "pits": 1 - (across * down) ** 2,
            "grid": np.maximum(across, down) ** 4,
            "ridges": across,
            "rings": np.cos(2 * math.pi * np.hypot(x, y) / self.period) / 2 + 0.5,
            "zigzags": np.cos(2 * math.pi * y / self.period + 2.5 * across) / 2 + 0.5,
        }[self.texture]
        return relief, np.clip((self.radius - _OUTLINES[self.outline](x, y)) * 8 + 0.5, 0, 1)


def make_press(press: tuple[str, str]) -> Record:
    """Simulate one (item, sensor) press, which deepens frame by frame.

    One press in five has no photo, and one in five no caption.
    """
    item, sensor = press
    rng = random.Random("/".join(press))
    stamp = Stamp(item)
    force = rng.uniform(0.7, 1.2)
    relief, inside = stamp.placed(rng)
    noise = np.random.default_rng(rng.getrandbits(32))
    depths = force * np.linspace(0.5, 1, FRAMES)
    frames = [_jpeg(_sensed(SENSORS[sensor], depth * inside * (1 + relief), noise)) for depth in depths]
    photos = [_jpeg(_photographed(stamp, rng))] if rng.random() < 0.8 else []
    fields = {"class": stamp.texture, "label": TEXTURES.index(stamp.texture)}
    fields |= {"caption": stamp.caption} if rng.random() < 0.8 else {}
    times = [(sensor, index) for index in range(FRAMES)]
    moments = [
        Moment(
            id=f"{item}/{sensor}/{index}",
            place="",
            item=item,
            sensor=sensor,
            recording="",
            order=(index,),
            samples=still_and_clip(times[: index + 1]),
            photo=(item, -1) if photos else None,
            fields=fields,
        )
        for index in range(FRAMES)
    ]
    return record_of(moments, frames, photos)


def _sensed(sensor: Sensor, height: np.ndarray, noise: np.random.Generator) -> np.ndarray:
    """Render a [SIZE, SIZE] height map as RGB from 0 to 1. Each light brightens the slopes that face it."""
    down, across = np.gradient(height)
    angles = np.radians(sensor.lights)
    pixels = sensor.gel + sensor.gain * (
        across[..., None] * np.cos(angles) + down[..., None] * np.sin(angles)
    )
    if sensor.has_markers:
        pixels[4::8, 4::8] *= 0.3
    return pixels + noise.normal(0, 0.015, pixels.shape)


def _photographed(stamp: Stamp, rng: random.Random) -> np.ndarray:
    """Render the stamp lying on a table, as RGB [SIZE, SIZE, 3] from 0 to 1."""
    relief, inside = (layer[..., None] for layer in stamp.placed(rng))
    table = np.asarray(drawing.ground(SIZE, SIZE, rng).reduce(drawing.SUPERSAMPLING)) / 255
    return table * (1 - inside) + inside * stamp.colour * (0.45 + 0.55 * relief)


def _jpeg(pixels: np.ndarray) -> Encoded:
    return pictures.encode(Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8)), "jpg", quality=90)
