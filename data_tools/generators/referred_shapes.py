"""Generate clips of three or four moving shapes, each with its masks and a sentence that fits no other."""

import math
import random
from itertools import combinations

import numpy as np
from PIL import Image, ImageDraw

from data_tools.generators import drawing
from data_tools.generators.drawing import COLOURS, SUPERSAMPLING
from data_tools.generators.moving_shapes import DIRECTIONS, OUTLINES, Shape, draw
from data_tools.media import pictures
from data_tools.shards.record import Record, Source
from data_tools.sources.referring.windows import with_clips

WIDTH, HEIGHT, FRAMES, WINDOW = 128, 96, 6, 3
_FORMS = (
    "the {colour} {outline} moving {direction}",
    "the {colour} thing that goes {direction}",
    "the {colour} {outline}",
    "the {outline}",
)


def source(split: str, count: int, seed: int) -> Source[str]:
    """Return a source of `count` clips."""
    return drawing.numbered_source(make_clip, split, count, seed, record_bytes=FRAMES * 5120)


def make_clip(name: str) -> Record:
    """Draw one clip, with a mask for each frame and a sentence for each shape."""
    rng = random.Random(name)
    shapes = _choose_shapes(rng)
    ground = drawing.ground(WIDTH, HEIGHT, rng)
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
    """Return the sentences that describe this shape and none of the others."""
    sentences = [form.format_map(vars(other)) for form in _FORMS for other in shapes]
    own = [form.format_map(vars(shape)) for form in _FORMS]
    return [sentence for sentence in own if sentences.count(sentence) == 1]


def _choose_shapes(rng: random.Random) -> list[Shape]:
    """Choose shapes that a sentence can tell apart.

    Two may share any two of colour, outline and direction, and one may pass behind another.
    """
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
        are_apart = all(
            math.dist(first.centre, second.centre) > 30 for first, second in combinations(shapes, 2)
        )
        if are_apart and all(_sentences(shape, shapes) for shape in shapes):
            return shapes


def _mask(shapes: list[Shape], time: float) -> Image.Image:
    """Draw a frame's mask, in which each shape has its number from 1 and the background is 0."""
    mask = Image.new("L", (WIDTH * SUPERSAMPLING, HEIGHT * SUPERSAMPLING))
    for number, shape in enumerate(shapes, 1):
        ImageDraw.Draw(mask).polygon(shape.corners(time), fill=number)
    return mask.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)
