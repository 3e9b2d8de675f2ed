"""Lay out captioned rows of images as one image, for previews and grids of samples."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ds_train.task import Batch

__all__ = ["preview_sheet", "sheet"]

# In pixels.
_MIN_HEIGHT = 96
_GAP = 4
_CAPTION_LETTERS = 32


def sheet(rows: Sequence[tuple[str, np.ndarray]]) -> np.ndarray:
    """Draw rows of images, with a caption to the left of each. Small images are enlarged by a whole factor.

    Args:
        rows: Each row's caption, and its images as uint8 [count, height, width, 3].

    Returns:
        uint8 [height, width, 3], as `Engine.preview` returns it.
    """
    font = ImageFont.load_default(14)
    captions = [" ".join(caption.split())[:_CAPTION_LETTERS] for caption, _ in rows]
    shape = rows[0][1].shape[1:3]
    height, width = (length * math.ceil(_MIN_HEIGHT / shape[0]) for length in shape)
    left = round(max(map(font.getlength, captions))) + 4 * _GAP
    columns = max(len(images) for _, images in rows)
    page = Image.new("RGB", (left + columns * (width + _GAP), _GAP + len(rows) * (height + _GAP)), "white")
    for row, (_, images) in enumerate(rows):
        top = _GAP + row * (height + _GAP)
        ImageDraw.Draw(page).text((2 * _GAP, top + height // 2 - 8), captions[row], "black", font)
        for column, pixels in enumerate(images):
            enlarged = Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
            page.paste(enlarged, (left + column * (width + _GAP), top))
    return np.asarray(page)


def preview_sheet(parts: Iterable[tuple[list[int], Batch]]) -> np.ndarray | None:
    """Draw a `sheet` with a row for each caption and a column for each sample.

    Args:
        parts: What `Evaluation.map` returns for a function that gives, by caption, a micro-batch's images as
            uint8 [count, height, width, 3].

    Returns:
        The sheet, or None if there were no samples.
    """
    batches = [images for _, images in parts]
    if not batches:
        return None
    return sheet([(name, np.concatenate([batch[name] for batch in batches])) for name in batches[0]])
