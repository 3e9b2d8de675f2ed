"""Turn a tile with its corners, and change its colours."""

import math

import numpy as np
from PIL import Image, ImageEnhance

from ds_train.data.transforms import stretch
from ds_train.engines.polygon.config import Inputs

_JITTER, _NOISE_VARIANCE = 0.2, (10, 50)


def turned(pixels: np.ndarray, size: int, angle: float, quarters: int) -> tuple[np.ndarray, np.ndarray]:
    """Rotated on a black canvas that just holds it, resized, and then given quarter turns.

    Also returns the matrix that moves an offset from the old centre, as a row, to one from the new centre.
    """
    sides, rotation = np.array(pixels.shape[1::-1]), _rotation(angle)
    matrix = rotation * size / (sides @ abs(rotation))
    square = stretch(pixels, size).numpy()
    if angle:
        backwards = (np.linalg.inv(matrix) * size / sides).T
        coefficients = np.column_stack([backwards, size / 2 * (1 - backwards.sum(axis=1))]).ravel().tolist()
        image = Image.fromarray(square)
        square = np.asarray(
            image.transform(image.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)
        )
    return np.rot90(square, quarters), matrix @ _rotation(quarters * math.pi / 2).round()


def _rotation(angle: float) -> np.ndarray:
    return np.array([(math.cos(angle), -math.sin(angle)), (math.sin(angle), math.cos(angle))])


def random_turn(inputs: Inputs, rng: np.random.Generator) -> tuple[float, int]:
    angle = rng.uniform(0, math.tau) if rng.random() < inputs.rotate else 0.0
    return angle, int(rng.integers(4)) if inputs.quarter_turns else 0


def recoloured(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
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
