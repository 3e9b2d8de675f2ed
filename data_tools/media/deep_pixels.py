"""Bring pictures that are stored with 16 bits a channel down to 8.

Cameras save 10, 12 or 14 bits in such files without saying so, and taking the top 8 of 16 would leave those
nearly black. So a picture is taken to have the fewest bits that hold its brightest value.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

_DEPTHS = (8, 10, 12, 14, 16)
# Pillow's names for the layouts of 16-bit colour end in the byte order: big, little or native.
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def eight_bit(image: Image.Image, reopen: Callable[[], Image.Image]) -> Image.Image:
    """Return a 16-bit image with 8 bits a channel, and any other image as it is.

    Args:
        image: Opened, but not yet decoded.
        reopen: Opens the same file again.
    """
    if image.mode.startswith("I"):
        return Image.fromarray(_scaled(np.asarray(image).clip(0, 0xFFFF)))
    tiles = [_as_raw(tile) for tile in getattr(image, "tile", [])]
    layouts = {_layout(tile) for tile in tiles}
    if layouts == {"LA;16B"}:  # Pillow cannot give the low bytes of grey with alpha.
        values = np.asarray(image).astype(np.uint16) << 8
    elif layouts and all(map(_DEEP_COLOUR.fullmatch, layouts)):
        # Pillow keeps only the high byte of colour. Told the other byte order, it keeps the low one.
        low_bytes: Any = reopen()
        low_bytes.tile = list(map(_with_other_byte_order, tiles))
        image.tile = tiles  # type: ignore[attr-defined]
        values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)
    else:
        return image
    colours, alpha = values[..., :3], values[..., 3:]
    return Image.fromarray(np.concatenate([_scaled(colours), _scaled(alpha)], axis=-1))


def _scaled(values: np.ndarray) -> np.ndarray:
    """Keep the top 8 of the bits that these values use."""
    used = int(values.max(initial=0)).bit_length()
    depth = next(depth for depth in _DEPTHS if depth >= used)
    return (values >> (depth - 8)).astype(np.uint8)


def _as_raw(tile: Any) -> Any:
    """Describe the pixels of a 16-bit colour PPM as raw bytes, since Pillow's own decoder rounds them."""
    is_deep_ppm = tile.codec_name == "ppm" and tile.args == ("RGB", 0xFFFF)
    return tile._replace(codec_name="raw", args="RGB;16B") if is_deep_ppm else tile


def _layout(tile: Any) -> str:
    """Return Pillow's name for how a tile's pixels are stored, such as `RGB;16B`."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _with_other_byte_order(tile: Any) -> Any:
    layout = _layout(tile)
    swapped = layout[:-1] + _OTHER_ORDER[layout[-1]]
    return tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
