"""Masks as files, and drawn over their frames."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage

# PASCAL VOC's, which DAVIS uses: an index's bits are dealt out to the colours, highest first.
_PALETTE = [
    sum((index >> 3 * place + colour & 1) << 7 - place for place in range(3))
    for index in range(256)
    for colour in range(3)
]
_TINTS = np.array(
    [(255, 0, 255), (0, 255, 0), (0, 200, 255), (255, 220, 0), (255, 60, 0), (110, 80, 255), (255, 255, 255)],
    np.uint8,
)


def mask_png(mask: np.ndarray) -> bytes:
    """A boolean mask as 0 and 255, or numbered objects with a palette."""
    image, encoded = Image.fromarray(mask * np.uint8(255) if mask.dtype == bool else mask), io.BytesIO()
    if mask.dtype != bool:
        image.putpalette(_PALETTE)
    image.save(encoded, "PNG")
    return encoded.getvalue()


def tinted(pixels: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Each object, numbered from 1, in a colour of its own and with a white outline."""
    drawn, marked = pixels.copy(), objects > 0
    drawn[marked] = drawn[marked] // 2 + _TINTS[(objects[marked].astype(int) - 1) % len(_TINTS)] // 2
    drawn[ndimage.binary_dilation(marked) & ~marked] = 255
    return drawn
