"""Samples to batches of pixels, tokens and successors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from data_tools.errors import BadSample
from data_tools.geo import outlines
from data_tools.media import labels, rle
from data_tools.reader import Sample
from ds_train.engines.polygon import augment
from ds_train.engines.polygon.config import Inputs
from ds_train.engines.polygon.sequences import Building, Coding, Target, in_reading_order
from ds_train.task import Batch


class Tile(NamedTuple):
    """A sample as it is stored, for scoring."""

    row: int
    name: Any
    # Width and height.
    size: tuple[int, int]
    buildings: list[Building]


class Example(NamedTuple):
    pixels: np.ndarray
    target: Target
    tile: Tile


def load_example(sample: Sample, inputs: Inputs, coding: Coding, rng: np.random.Generator | None) -> Example:
    """Without `rng`, it is only resized."""
    if sample.frame_count != 1:
        raise BadSample("the sample is not one picture")
    (stored,) = sample.pictures([0])
    size = stored.shape[1], stored.shape[0]
    tile = Tile(sample.row, sample.fields.get("id"), size, list(_buildings(sample.fields, size)))
    pixels, matrix = augment.turned(
        stored, inputs.size, *(augment.random_turn(inputs, rng) if rng else (0, 0))
    )
    if rng and inputs.recolour:
        pixels = augment.recoloured(pixels, rng)
    moved: list[Building] = [
        [(ring - np.divide(size, 2)) @ matrix + inputs.size / 2 for ring in rounded]
        for rings in tile.buildings
        if (rounded := _usable([ring.round() for ring in rings]))
    ]
    return Example(
        pixels, coding.target(in_reading_order(moved) if inputs.order == "sorted" else moved), tile
    )


def _buildings(fields: dict[str, Any], size: tuple[int, int]) -> Iterator[Building]:
    for instance in labels.instances_of(fields):
        if isinstance(outline := instance.get("segmentation") or [], dict):
            shapes = (one.simplify(outlines.TRACED_TOLERANCE) for one in outlines.traced(rle.decode(outline)))
            outline = [ring for shape in shapes for ring in outlines.rings_of(shape)]
        if rings := _usable([np.reshape(ring, (-1, 2)).clip(0, size) for ring in outline]):
            yield rings


def _usable(rings: Sequence[np.ndarray]) -> list[outlines.Ring]:
    return [ring for ring in map(outlines.open_ring, rings) if len(ring) >= 3]


def stack(examples: Sequence[Example]) -> Batch:
    pixels, targets, tiles = zip(*examples, strict=True)
    arrays = {"pixels": pixels} | dict(zip(Target._fields, zip(*targets, strict=True), strict=True))
    return {name: torch.from_numpy(np.stack(values)) for name, values in arrays.items()} | {"tiles": tiles}
