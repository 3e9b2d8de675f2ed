"""Turn samples into batches of pixels, corner tokens and successors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from shapely import Geometry

from data_tools.errors import BadSample
from data_tools.geo import lines, outlines
from data_tools.media import labels, rle
from data_tools.reader import Sample
from ds_train.engines.polygon import augment
from ds_train.engines.polygon.config import Inputs
from ds_train.engines.polygon.sequences import (
    Coding,
    Instance,
    Target,
    in_reading_order,
    lines_in_reading_order,
)
from ds_train.task import Batch


class Tile(NamedTuple):
    """A sample's size and instances as they are stored, which predictions are scored against."""

    row: int
    name: Any
    # Width and height.
    size: tuple[int, int]
    instances: list[Instance]


class Prediction(NamedTuple):
    """A tile's predicted and true polygons or lines, both in the pixels of the stored tile."""

    tile: Tile
    predicted: list[Geometry]
    true: list[Geometry]


class Example(NamedTuple):
    """One prepared sample, whose pixels are uint8 [size, size, 3]."""

    pixels: np.ndarray
    target: Target
    tile: Tile


def load_example(sample: Sample, inputs: Inputs, coding: Coding, rng: np.random.Generator | None) -> Example:
    """Decode a tile, augment it if `rng` is given, resize it, and encode its shapes."""
    if sample.frame_count != 1:
        raise BadSample("the sample is not one picture")
    (stored,) = sample.pictures([0])
    size = stored.shape[1], stored.shape[0]
    tile = Tile(sample.row, sample.fields.get("id"), size, list(_read_instances(sample.fields, size, coding)))
    angle, quarter_turns = augment.random_rotation(inputs, rng) if rng else (0, 0)
    pixels, matrix = augment.rotate(stored, inputs.size, angle, quarter_turns)
    if rng and inputs.recolour:
        pixels = augment.jitter_colours(pixels, rng)
    rounded = (_valid_rings([ring.round() for ring in rings], coding) for rings in tile.instances)
    instances: list[Instance] = [
        [(ring - np.divide(size, 2)) @ matrix + inputs.size / 2 for ring in rings]
        for rings in rounded
        if rings
    ]
    if inputs.order == "sorted":
        instances = lines_in_reading_order(instances) if coding.has_lines else in_reading_order(instances)
    return Example(pixels, coding.target(instances), tile)


def _read_instances(fields: dict[str, Any], size: tuple[int, int], coding: Coding) -> Iterator[Instance]:
    """Yield the rings of each COCO instance, clipped to the tile. A run-length mask is traced first."""
    for instance in labels.instances_of(fields):
        outline = instance.get("segmentation") or []
        if isinstance(outline, dict):
            shapes = (
                shape.simplify(outlines.TRACED_TOLERANCE) for shape in outlines.traced(rle.decode(outline))
            )
            outline = [ring for shape in shapes for ring in outlines.rings_of(shape)]
        rings = _valid_rings([np.reshape(ring, (-1, 2)).clip(0, size) for ring in outline], coding)
        if rings:
            yield rings


def _valid_rings(rings: Sequence[np.ndarray], coding: Coding) -> list[outlines.Ring]:
    """Remove repeated points and a polygon's closing ones, and then the rings with too few corners."""
    tidy = lines.without_repeats if coding.has_lines else outlines.open_ring
    return [ring for ring in map(tidy, rings) if len(ring) >= coding.fewest_corners]


def stack(examples: Sequence[Example]) -> Batch:
    """Make a batch of "pixels", the stacked fields of `Target`, and the "tiles" for scoring."""
    return {
        "pixels": torch.from_numpy(np.stack([example.pixels for example in examples])),
        "tokens": torch.from_numpy(np.stack([example.target.tokens for example in examples])),
        "successors": torch.from_numpy(np.stack([example.target.successors for example in examples])),
        "dropped": torch.tensor([example.target.dropped for example in examples]),
        "tiles": [example.tile for example in examples],
    }
