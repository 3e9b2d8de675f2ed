"""Draw pictures for docs/tutorial.md: `pictures/CLASS/000.png` and so on, and one more in `new.png`."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

# Each class is a regular polygon with this many sides.
SIDES = {"circle": 60, "square": 4, "triangle": 3}
PICTURES_PER_CLASS = 200


def draw(sides: int, rng: random.Random) -> Image.Image:
    """Draw a light shape on a dark ground, with a random colour, place, size and angle."""
    ground = tuple(rng.randrange(100) for _ in "RGB")
    colour = tuple(rng.randrange(130, 256) for _ in "RGB")
    centre = (rng.randint(36, 60), rng.randint(36, 60))
    radius = rng.randint(20, 34)
    image = Image.new("RGB", (96, 96), ground)
    ImageDraw.Draw(image).regular_polygon((centre, radius), sides, rotation=rng.randrange(360), fill=colour)
    return image


def main() -> None:
    """Write the pictures into the working directory, and refuse to touch any that are there."""
    if Path("pictures").exists() or Path("new.png").exists():
        raise SystemExit("pictures/ or new.png already exists; move it away, or use it as it is")
    rng = random.Random(0)
    for name, sides in SIDES.items():
        folder = Path("pictures", name)
        folder.mkdir(parents=True)
        for index in range(PICTURES_PER_CLASS):
            draw(sides, rng).save(folder / f"{index:03}.png")
    draw(SIDES["triangle"], rng).save("new.png")


if __name__ == "__main__":
    main()
