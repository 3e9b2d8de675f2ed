"""Rows of pictures with a caption beside each, for previews and grids of samples."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ds_train.task import Batch

_SMALLEST, _GAP, _CAPTION_LETTERS = 96, 4, 32


def sheet(rows: Sequence[tuple[str, np.ndarray]]) -> np.ndarray:
    """Each row is uint8 [count, height, width, 3]. Small pictures are enlarged by a whole factor."""
    font, shape = ImageFont.load_default(14), rows[0][1].shape[1:3]
    captions = [" ".join(caption.split())[:_CAPTION_LETTERS] for caption, _ in rows]
    height, width = (length * -(-_SMALLEST // shape[0]) for length in shape)
    left, pitch = round(max(map(font.getlength, captions))) + 4 * _GAP, width + _GAP
    columns = max(len(pictures) for _, pictures in rows)
    page = Image.new("RGB", (left + columns * pitch, _GAP + len(rows) * (height + _GAP)), "white")
    for row, (caption, (_, pictures)) in enumerate(zip(captions, rows, strict=True)):
        top = _GAP + row * (height + _GAP)
        ImageDraw.Draw(page).text((2 * _GAP, top + height // 2 - 8), caption, "black", font)
        for column, pixels in enumerate(pictures):
            enlarged = Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
            page.paste(enlarged, (left + column * pitch, top))
    return np.asarray(page)


def preview_sheet(parts: Iterable[tuple[list[int], Batch]]) -> np.ndarray | None:
    """Joins what `Evaluation.map` returns: for each micro-batch, pictures by caption."""
    batches = [pictures for _, pictures in parts]
    if not batches:
        return None
    return sheet([(name, np.concatenate([batch[name] for batch in batches])) for name in batches[0]])
