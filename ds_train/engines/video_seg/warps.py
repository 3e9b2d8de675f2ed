"""Turn a still into a clip: the image itself among randomly warped copies."""

import math

import numpy as np
from PIL import Image

# The most that a copy's pixel values change, and its rotation.
_BRIGHTNESS = 40
_DEGREES = 20
# As shares of the image.
_CORNER_JITTER = 0.08
_SHIFT = 0.1
_BLUR_CHANCE = 0.25
_BLUR_LENGTHS = (9, 11)
_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


def warped_clip(
    pixels: np.ndarray, mask: np.ndarray, frames: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Make `frames` frames and masks from a [height, width, 3] still and its bool mask, in random order."""
    copies = [(pixels, mask), *(_warped(pixels, mask, rng) for _ in range(frames - 1))]
    order = rng.permutation(frames)
    return np.stack([copies[index][0] for index in order]), np.stack([copies[index][1] for index in order])


def _warped(pixels: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Make one copy with another brightness and perspective, and sometimes motion blur."""
    size = (mask.shape[1], mask.shape[0])
    change = int(rng.integers(-_BRIGHTNESS, _BRIGHTNESS + 1))
    lit = Image.fromarray(pixels).point([min(max(value + change, 0), 255) for value in range(256)] * 3)
    warp = _homography(_CORNERS * size, _source_corners(np.array(size), rng))
    moved = np.asarray(lit.transform(size, Image.Transform.PERSPECTIVE, warp, Image.Resampling.BILINEAR))
    outline = Image.fromarray(mask.astype(np.uint8)).transform(size, Image.Transform.PERSPECTIVE, warp)
    if rng.random() < _BLUR_CHANCE:
        moved = _blurred(moved, int(rng.choice(_BLUR_LENGTHS)), rng.uniform(0, math.pi))
    return moved, np.asarray(outline) > 0


def _source_corners(size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw where the copy's corners lie in the image: moved inwards, rotated and shifted."""
    inwards = np.abs(rng.normal(0, _CORNER_JITTER, (4, 2))).clip(max=0.4) * (1 - 2 * _CORNERS)
    angle = math.radians(rng.uniform(-_DEGREES, _DEGREES))
    turn = np.array([(math.cos(angle), math.sin(angle)), (-math.sin(angle), math.cos(angle))])
    return (_CORNERS + inwards - 0.5) * size @ turn + (0.5 + rng.uniform(-_SHIFT, _SHIFT, 2)) * size


def _homography(starts: np.ndarray, ends: np.ndarray) -> list[float]:
    """Solve for Pillow's eight coefficients of the map that takes four points to four others."""
    rows = []
    for (x, y), (to_x, to_y) in zip(starts, ends, strict=True):
        rows += [(x, y, 1, 0, 0, 0, -to_x * x, -to_x * y), (0, 0, 0, x, y, 1, -to_y * x, -to_y * y)]
    return np.linalg.solve(np.array(rows, float), ends.ravel()).tolist()


def _blurred(pixels: np.ndarray, length: int, angle: float) -> np.ndarray:
    """Apply motion blur: the mean along a line through each pixel."""
    reach = length // 2
    height, width, _ = pixels.shape
    padded = np.pad(pixels, ((reach, reach), (reach, reach), (0, 0)), "edge")
    total = np.full(pixels.shape, reach, np.uint16)
    for step in range(-reach, reach + 1):
        top, left = reach + round(step * math.sin(angle)), reach + round(step * math.cos(angle))
        total += padded[top : top + height, left : left + width]
    return (total // length).astype(np.uint8)
