"""Augment a tile: rotate it together with its corners, and change its colours."""

import math

import numpy as np
from PIL import Image, ImageEnhance

from ds_train.data.transforms import stretch
from ds_train.engines.polygon.config import Inputs

_JITTER = 0.2
_NOISE_VARIANCE = (10, 50)


def rotate(pixels: np.ndarray, size: int, angle: float, quarter_turns: int) -> tuple[np.ndarray, np.ndarray]:
    """Rotate a tile on a black canvas that just holds it, resize it to a square, and add quarter turns.

    Args:
        pixels: uint8 [height, width, 3].
        angle: In radians.

    Returns:
        The pixels [size, size, 3], and a matrix [2, 2] that maps a row (x, y) of offsets from the old centre
        to offsets from the new one.
    """
    sides = np.array(pixels.shape[1::-1])
    rotation = _rotation_matrix(angle)
    matrix = rotation * size / (sides @ abs(rotation))
    square = stretch(pixels, size).numpy()
    if angle:
        inverse = (np.linalg.inv(matrix) * size / sides).T
        coefficients = np.column_stack([inverse, size / 2 * (1 - inverse.sum(axis=1))]).ravel().tolist()
        image = Image.fromarray(square)
        square = np.asarray(
            image.transform(image.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)
        )
    return np.rot90(square, quarter_turns), matrix @ _rotation_matrix(quarter_turns * math.pi / 2).round()


def _rotation_matrix(angle: float) -> np.ndarray:
    return np.array([(math.cos(angle), -math.sin(angle)), (math.sin(angle), math.cos(angle))])


def random_rotation(inputs: Inputs, rng: np.random.Generator) -> tuple[float, int]:
    """Draw the `angle` and `quarter_turns` for `rotate`."""
    angle = rng.uniform(0, math.tau) if rng.random() < inputs.rotate else 0.0
    return angle, int(rng.integers(4)) if inputs.quarter_turns else 0


def jitter_colours(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply random brightness, contrast, saturation, hue, greyscale and noise to uint8 pixels."""
    image = Image.fromarray(pixels)
    if rng.random() < 0.5:
        gain, offset = rng.uniform(-_JITTER, _JITTER, 2)
        image = image.point(((1 + gain) * np.arange(256) + 255 * offset).clip(0, 255).round().tolist() * 3)
    if rng.random() < 0.5:
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(1 + rng.uniform(-_JITTER, _JITTER))
        hues = np.roll(np.arange(256), round(256 * rng.uniform(-_JITTER, _JITTER))).tolist()
        image = image.convert("HSV").point([*hues, *range(256), *range(256)]).convert("RGB")
    if rng.random() < 0.4:
        image = image.convert("L").convert("RGB")
    if rng.random() < 0.5:
        noise = math.sqrt(rng.uniform(*_NOISE_VARIANCE)) * rng.standard_normal(pixels.shape, np.float32)
        return (np.asarray(image) + noise).clip(0, 255).round().astype(np.uint8)
    return np.asarray(image)
