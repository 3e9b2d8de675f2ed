"""Clips of three or four moving shapes, each with its masks and a sentence that fits no other."""

import math
import random
from itertools import combinations

import numpy as np
from PIL import Image, ImageDraw

from data_tools.generators import drawing
from data_tools.generators.drawing import COLOURS, SUPERSAMPLING
from data_tools.generators.moving_shapes import DIRECTIONS, OUTLINES, Shape, draw
from data_tools.media import pictures
from data_tools.shards.record import Entry, Record, Source
from data_tools.sources.referring.windows import with_clips

WIDTH, HEIGHT, FRAMES, WINDOW = 128, 96, 6, 3
_FORMS = (
    "the {colour} {outline} moving {direction}",
    "the {colour} thing that goes {direction}",
    "the {colour} {outline}",
    "the {outline}",
)


def source(split: str, count: int, seed: int) -> Source[str]:
    names = (f"{split}-{seed}-{number:06d}" for number in range(count))
    return Source(lambda _: (Entry(name, name, name, FRAMES * 5120) for name in names), make_clip)


def make_clip(name: str) -> Record:
    rng = random.Random(name)
    shapes, ground = _choose_shapes(rng), drawing.ground(WIDTH, HEIGHT, rng)
    times = [frame / (FRAMES - 1) for frame in range(FRAMES)]
    masks = [_mask(shapes, time) for time in times]
    sentences = [
        {"caption": rng.choice(_sentences(shape, shapes)), "object": number}
        for number, shape in enumerate(shapes, 1)
    ]
    frames = [("jpg", draw(ground, shapes, time)) for time in times]
    record = Record({"id": name}, frames, sentences, masks=[pictures.encode(mask, "png") for mask in masks])
    return with_clips(record, [set(np.unique(np.asarray(mask)).tolist()) for mask in masks], WINDOW)


def _sentences(shape: Shape, shapes: list[Shape]) -> list[str]:
    """Those that fit it alone."""
    said = [[form.format_map(vars(one)) for one in shapes] for form in _FORMS]
    return [own for texts in said if texts.count(own := texts[shapes.index(shape)]) == 1]


def _choose_shapes(rng: random.Random) -> list[Shape]:
    """Two may share any two of colour, outline and direction, and one may pass behind another."""
    count = rng.choice((3, 4))
    while True:
        shapes = [
            Shape(
                colour,
                rng.choice(list(OUTLINES)),
                rng.choice(list(DIRECTIONS)),
                fill=drawing.shade(colour, rng),
                centre=(rng.uniform(20, WIDTH - 20), rng.uniform(18, HEIGHT - 18)),
                radius=rng.uniform(10, 16),
                angle=rng.uniform(0, math.tau),
                travel=rng.uniform(20, 32),
            )
            for colour in rng.choices(list(COLOURS), k=count)
        ]
        are_apart = all(math.dist(one.centre, other.centre) > 30 for one, other in combinations(shapes, 2))
        if are_apart and all(_sentences(shape, shapes) for shape in shapes):
            return shapes


def _mask(shapes: list[Shape], time: float) -> Image.Image:
    mask = Image.new("L", (WIDTH * SUPERSAMPLING, HEIGHT * SUPERSAMPLING))
    for number, shape in enumerate(shapes, 1):
        ImageDraw.Draw(mask).polygon(shape.corners(time), fill=number)
    return mask.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)
