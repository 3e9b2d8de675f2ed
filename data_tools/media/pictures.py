"""Encoded pictures to upright 8-bit RGB arrays, and quick checks that need no decoding."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from data_tools.errors import BadSample

MAX_PIXELS = 64_000_000
EXTENSIONS = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "jpe", "jfif")
# Pillow's other readers stay off: some of them start programs.
_FORMATS = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp", "GIF": "gif", "BMP": "bmp", "TIFF": "tif"}
_ENDINGS = {"jpg": b"\xff\xd9", "png": b"IEND\xaeB`\x82"}
_JPEG, _EXIF = b"\xff\xd8\xff", b"Exif\0\0"
_ORIENTATION, _LONG = 0x0112, 4

Size = tuple[int, int]


class Turn(NamedTuple):
    """What makes stored pixels upright, in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def size(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transpose else size

    def pixels(self, pixels: np.ndarray) -> np.ndarray:
        if not any(self):
            return pixels
        turned = pixels.swapaxes(0, 1) if self.transpose else pixels
        return turned[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1].copy()


UPRIGHT = Turn()
_EXIF_TURNS = {
    2: Turn(flip_x=True),
    3: Turn(flip_x=True, flip_y=True),
    4: Turn(flip_y=True),
    5: Turn(transpose=True),
    6: Turn(transpose=True, flip_x=True),
    7: Turn(transpose=True, flip_x=True, flip_y=True),
    8: Turn(transpose=True, flip_y=True),
}


class Header(NamedTuple):
    # From the content, whatever the file is called.
    extension: str
    stored_size: Size
    turn: Turn = UPRIGHT

    @property
    def size(self) -> Size:
        return self.turn.size(self.stored_size)


def header(payload: bytes) -> Header:
    if size := _plain_jpeg_size(payload):
        return Header("jpg", size, _jpeg_turn(payload))
    with opened(payload) as image:
        # Pillow calls a JPEG with extra views an MPO.
        return Header(_FORMATS.get(str(image.format), "jpg"), image.size, turn_of(image))


def checked(payload: bytes) -> tuple[str, bytes]:
    """The true extension, and the bytes. Decodes only what does not end as its format should."""
    extension = "jpg" if _plain_jpeg_size(payload) else header(payload).extension
    if extension not in _ENDINGS or not payload.endswith(_ENDINGS[extension]):
        decode(payload)
    return extension, payload


def decode(payload: bytes) -> np.ndarray:
    """uint8 [height, width, 3]."""
    if _plain_jpeg_size(payload):
        # The same pixels as Pillow's without its two copies. Pillow forgives more, so it has the last word.
        with suppress(ValueError):
            return _jpeg_turn(payload).pixels(simplejpeg.decode_jpeg(payload))
    with opened(payload) as image:
        return turn_of(image).pixels(np.array(_rgb(image)))


def mask_numbers(payload: bytes) -> np.ndarray:
    """[height, width]: a number for each object, and 0 for the background."""
    with opened(payload) as mask:
        return np.asarray(mask.convert("L") if len(mask.getbands()) > 1 else mask)


def encode(image: Image.Image, extension: str, quality: int = 95) -> tuple[str, bytes]:
    """A JPEG for a format that is lossy anyway, and otherwise a PNG."""
    encoded, is_lossy = io.BytesIO(), extension in ("jpg", "webp")
    image.save(encoded, "JPEG" if is_lossy else "PNG", quality=quality, exif=b"")
    return "jpg" if is_lossy else "png", encoded.getvalue()


def check_size(size: Size) -> Size:
    if size[0] * size[1] > MAX_PIXELS:
        raise BadSample(f"{size[0]}×{size[1]} is over the limit of {MAX_PIXELS:,} pixels")
    return size


@contextmanager
def opened(payload: bytes) -> Iterator[Image.Image]:
    """Pillow's view of the stored pixels. A failure to decode them inside the block is a BadSample."""
    try:
        image = Image.open(io.BytesIO(payload), formats=list(_FORMATS))
        check_size(image.size)
        if image.format == "TIFF" and image.mode.startswith("I;16"):
            # Pillow takes the wrong pixel format for a lone 16-bit band that is declared a plane.
            image.tile = [
                tile._replace(args=(image.mode, *tile.args[1:]))
                if isinstance(tile.args, tuple) and tile.args[0] == "I"
                else tile
                for tile in image.tile
            ]
        yield image
    except Image.UnidentifiedImageError:
        raise BadSample("not a JPEG, PNG, WebP, GIF, BMP or TIFF picture") from None
    except Image.DecompressionBombError:
        raise BadSample(f"the picture is over the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, OverflowError, struct.error) as error:
        raise BadSample(f"the picture does not decode: {error}") from None


def turn_of(image: Image.Image) -> Turn:
    return _exif_turn(image.info.get("exif", b""))  # A TIFF has none here, as Pillow turns it itself.


def _exif_turn(data: bytes) -> Turn:
    """Looks for the one tag. Pillow parses them all, which takes a sixth as long as decoding a photo."""
    data = data.removeprefix(_EXIF)
    order = "<" if data.startswith(b"II") else ">"
    with suppress(struct.error):  # Viewers ignore bad EXIF too.
        (first,) = struct.unpack_from(f"{order}I", data, 4)
        for number in range(*struct.unpack_from(f"{order}H", data, first)):
            tag, kind, _, value = struct.unpack_from(f"{order}HHI4s", data, first + 2 + 12 * number)
            if tag == _ORIENTATION:
                (orientation,) = struct.unpack_from(order + ("I" if kind == _LONG else "H"), value)
                return _EXIF_TURNS.get(orientation, UPRIGHT)
    return UPRIGHT


def _jpeg_turn(payload: bytes) -> Turn:
    """Steps over the segments before the pixels, which is twenty times as quick as opening the picture."""
    at = 2
    while len(payload) > at + 4 and payload[at] == 0xFF and payload[at + 1] != 0xDA:
        end = at + 2 + int.from_bytes(payload[at + 2 : at + 4])
        if payload[at + 1] == 0xE1 and payload.startswith(_EXIF, at + 4):
            return _exif_turn(payload[at + 4 : end])
        at = end
    return UPRIGHT


def _plain_jpeg_size(payload: bytes) -> Size | None:
    if payload.startswith(_JPEG):
        with suppress(ValueError, KeyError):  # The latter for rare kinds of subsampling.
            height, width, colours, _ = simplejpeg.decode_jpeg_header(payload)
            if colours in ("YCbCr", "Gray"):
                return check_size((int(width), int(height)))
    return None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values to white.
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
