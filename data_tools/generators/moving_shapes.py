"""Generate clips of two moving shapes, each with a caption and a question that only its frames answer."""

import math
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

from data_tools.generators import drawing
from data_tools.generators.drawing import COLOURS, SUPERSAMPLING
from data_tools.shards.record import Record, Source

WIDTH, HEIGHT, FRAMES = 80, 64, 8
# The corners of each outline, as distances from the centre at equal angles.
OUTLINES = {"circle": [1.0] * 24, "square": [1.2] * 4, "triangle": [1.3] * 3, "star": [1.35, 0.55] * 5}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
ANSWERS = [*COLOURS, *OUTLINES, *DIRECTIONS]


@dataclass(frozen=True)
class Shape:
    """A coloured shape that moves `travel` pixels in a straight line. Its `str` is its caption."""

    colour: str
    outline: str
    direction: str
    fill: tuple[int, ...]
    # Where the shape is halfway through the clip.
    centre: tuple[float, float]
    radius: float
    angle: float
    travel: float

    def corners(self, time: float) -> list[tuple[float, float]]:
        """Return the corners in a supersampled drawing, at a time from 0 (first frame) to 1 (last)."""
        step_x, step_y = DIRECTIONS[self.direction]
        x = self.centre[0] + step_x * self.travel * (time - 0.5)
        y = self.centre[1] + step_y * self.travel * (time - 0.5)
        distances = OUTLINES[self.outline]
        angles = [self.angle + math.tau * corner / len(distances) for corner in range(len(distances))]
        corners = [
            (x + self.radius * distance * math.cos(angle), y + self.radius * distance * math.sin(angle))
            for distance, angle in zip(distances, angles, strict=True)
        ]
        return [(x * SUPERSAMPLING, y * SUPERSAMPLING) for x, y in corners]

    def __str__(self) -> str:
        article = "an" if self.colour[0] in "aeiou" else "a"
        return f"{article} {self.colour} {self.outline} moves {self.direction}"


def source(split: str, count: int, seed: int) -> Source[str]:
    """Return a source of `count` clips."""
    return drawing.numbered_source(make_clip, split, count, seed, record_bytes=FRAMES * 2048, answers=ANSWERS)


def make_clip(name: str) -> Record:
    """Draw one clip, with its caption, a question, four options and the answer's number in `ANSWERS`."""
    rng = random.Random(name)
    shapes = _choose_shapes(rng)
    ground = drawing.ground(WIDTH, HEIGHT, rng)
    frames = [("jpg", draw(ground, shapes, frame / (FRAMES - 1))) for frame in range(FRAMES)]
    caption = " and ".join(map(str, rng.sample(shapes, 2)))
    asked = rng.choice(shapes)
    question, answer = rng.choice(
        [
            (f"what colour is the {asked.outline}?", asked.colour),
            (f"what shape is {asked.colour}?", asked.outline),
            (f"which way does the {asked.colour} {asked.outline} move?", asked.direction),
        ]
    )
    annotation = {"caption": caption, "question": question, "answer": ANSWERS.index(answer)}
    alike = next(words for words in (COLOURS, OUTLINES, DIRECTIONS) if answer in words)
    options = [answer, *rng.sample([word for word in alike if word != answer], 3)]
    annotation |= {f"option_{number}": option for number, option in enumerate(rng.sample(options, 4))}
    return Record({"id": name}, frames, [annotation], samples=[0])


def _choose_shapes(rng: random.Random) -> list[Shape]:
    """Choose two shapes that lie apart, and differ in colour and in outline."""
    while True:
        centres = [(rng.uniform(20, WIDTH - 20), rng.uniform(16, HEIGHT - 16)) for _ in range(2)]
        if math.dist(*centres) > 20:
            break
    return [
        Shape(
            colour,
            outline,
            rng.choice(list(DIRECTIONS)),
            fill=drawing.shade(colour, rng),
            centre=centre,
            radius=rng.uniform(7, 11),
            angle=rng.uniform(0, math.tau),
            travel=rng.uniform(18, 28),
        )
        for colour, outline, centre in zip(
            rng.sample(list(COLOURS), 2), rng.sample(list(OUTLINES), 2), centres, strict=True
        )
    ]


def draw(ground: Image.Image, shapes: list[Shape], time: float) -> bytes:
    """Draw the frame at a time from 0 to 1, as a JPEG."""
    frame = ground.copy()
    for shape in shapes:
        ImageDraw.Draw(frame).polygon(shape.corners(time), fill=shape.fill)
    return drawing.jpeg(frame)
