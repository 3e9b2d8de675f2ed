"""Decode images to upright 8-bit RGB arrays, and check them quickly without decoding."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from data_tools.errors import BadSample
from data_tools.media import deep_pixels

MAX_PIXELS = 64_000_000
# Pillow's readers of pictures, each with its extensions, the usual one first. Those for EPS, IPTC and WMF
# stay off, as they can start programs. TGA and IM files have no signature, so they are tried last.
_FORMATS = {
    "JPEG": "jpg jpeg jpe jfif",
    "PNG": "png apng",
    "WEBP": "webp",
    "GIF": "gif",
    "BMP": "bmp",
    "TIFF": "tif tiff",
    "AVIF": "avif",
    "PPM": "ppm pgm pbm pnm",
    "JPEG2000": "jp2 j2k j2c jpc jpf jpx",
    "QOI": "qoi",
    "PSD": "psd",
    "PCX": "pcx",
    "DCX": "dcx",
    "DDS": "dds",
    "BLP": "blp",
    "DIB": "dib",
    "SGI": "sgi",
    "SUN": "ras",
    "FITS": "fits",
    "PIXAR": "pxr",
    "MSP": "msp",
    "XBM": "xbm",
    "XPM": "xpm",
    "ICNS": "icns",
    "ICO": "ico",
    "TGA": "tga",
    "IM": "im",
}
EXTENSIONS = tuple(" ".join(_FORMATS.values()).split())
_ENDINGS = {"jpg": b"\xff\xd9", "png": b"IEND\xaeB`\x82"}
# What Pillow's readers raise for a damaged file.
_DECODING_ERRORS = (
    *(OSError, ValueError, TypeError, SyntaxError, EOFError, struct.error),
    *(ArithmeticError, LookupError, RuntimeError, AssertionError),
)
_JPEG_START = b"\xff\xd8\xff"

# Width and height.
Size = tuple[int, int]


class Turn(NamedTuple):
    """An EXIF orientation, as the steps that make stored pixels upright. They apply in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def size(self, size: Size) -> Size:
        """Return an image's width and height after this turn."""
        return (size[1], size[0]) if self.transpose else size

    def pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Apply this turn to an array [height, width, ...]."""
        if not any(self):
            return pixels
        turned = pixels.swapaxes(0, 1) if self.transpose else pixels
        flipped_axes = [axis for axis, is_flipped in enumerate((self.flip_y, self.flip_x)) if is_flipped]
        return np.flip(turned, tuple(flipped_axes)).copy()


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
    """What an image file says of itself before its pixels."""

    # From the content, whatever the file is called.
    extension: str
    stored_size: Size
    turn: Turn = UPRIGHT

    @property
    def size(self) -> Size:
        """The width and height of the upright image."""
        return self.turn.size(self.stored_size)


def header(payload: bytes) -> Header:
    """Read an image's format, size and orientation, without decoding it."""
    size = _plain_jpeg_size(payload)
    if size:
        return Header("jpg", size, _jpeg_turn(payload))
    with opened(payload) as image:
        # Pillow calls a JPEG with extra views an MPO.
        extension = _FORMATS.get(str(image.format), "jpg").split()[0]
        return Header(extension, image.size, _exif_turn(image.info.get("exif")))


def checked(payload: bytes) -> tuple[str, bytes]:
    """Return an image's true extension and its bytes, or raise BadSample if it is truncated.

    Only a file that does not end as its format should is decoded to find out.
    """
    extension = "jpg" if _plain_jpeg_size(payload) else header(payload).extension
    if extension not in _ENDINGS or not payload.endswith(_ENDINGS[extension]):
        decode(payload)
    return extension, payload


def decode(payload: bytes, short_side: int | None = None) -> np.ndarray:
    """Decode an image to upright RGB, uint8 [height, width, 3]. Transparent pixels become white.

    Args:
        payload: The image's file.
        short_side: Lets a JPEG be decoded at a half, a quarter or an eighth of its size, which is faster, as
            long as its shorter side keeps this many pixels.
    """
    size = _plain_jpeg_size(payload)
    if size:
        width, height = _reduced(size, short_side) if short_side else size
        # simplejpeg gives Pillow's pixels with two copies fewer. Pillow reads some files that it refuses.
        with suppress(ValueError):
            limits = {} if (width, height) == size else {"min_width": width, "min_height": height}
            return _jpeg_turn(payload).pixels(simplejpeg.decode_jpeg(payload, **limits))
    with opened(payload) as image:
        turn = _exif_turn(image.info.get("exif"))
        shallow = deep_pixels.eight_bit(
            image, lambda: Image.open(io.BytesIO(payload), formats=list(_FORMATS))
        )
        return turn.pixels(np.array(_rgb(shallow)))


def decode_mask(payload: bytes) -> np.ndarray:
    """Decode a mask to [height, width], with a number for each object and 0 for the background."""
    with opened(payload) as mask:
        return np.asarray(mask.convert("L") if len(mask.getbands()) > 1 else mask)


def encode(image: Image.Image, extension: str, quality: int = 95) -> tuple[str, bytes]:
    """Encode an image as a JPEG if `extension` names a lossy format, and otherwise as a PNG.

    Returns:
        The new file's extension and its bytes.
    """
    is_lossy = extension in ("jpg", "webp", "avif")
    encoded = io.BytesIO()
    image.save(encoded, "JPEG" if is_lossy else "PNG", quality=quality, exif=b"")
    return "jpg" if is_lossy else "png", encoded.getvalue()


def check_size(size: Size) -> Size:
    """Return `size`, or raise BadSample if it has more than MAX_PIXELS pixels."""
    if size[0] * size[1] > MAX_PIXELS:
        raise BadSample(f"{size[0]}×{size[1]} is over the limit of {MAX_PIXELS:,} pixels")
    return size


@contextmanager
def opened(payload: bytes) -> Iterator[Image.Image]:
    """Open an image with Pillow, as it is stored. A failure to decode it inside the block is a BadSample."""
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
        raise BadSample("not a JPEG, a PNG or another kind of picture that Pillow reads") from None
    except Image.DecompressionBombError:
        raise BadSample(f"the picture is over the limit of {MAX_PIXELS:,} pixels") from None
    except _DECODING_ERRORS as error:
        raise BadSample(f"the picture does not decode: {error}") from None


def _exif_turn(data: bytes | None) -> Turn:
    """Read the orientation from an image's EXIF data. A TIFF gives none, as Pillow rotates it itself."""
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):  # Viewers ignore bad EXIF too.
        exif = Image.Exif()
        exif.load(data or b"")
        return _EXIF_TURNS.get(exif.get(ExifTags.Base.Orientation, 1), UPRIGHT)
    return UPRIGHT


def _jpeg_turn(payload: bytes) -> Turn:
    """Find a JPEG's EXIF segment, and return its orientation.

    Opening every JPEG with Pillow takes ten times as long as this, which would slow down loading.
    """
    start = 2
    # A segment is 0xFF, a marker and a two-byte length. The marker 0xDA begins the pixels, and 0xE1 EXIF.
    while len(payload) > start + 4 and payload[start] == 0xFF and payload[start + 1] != 0xDA:
        end = start + 2 + int.from_bytes(payload[start + 2 : start + 4])
        if payload[start + 1] == 0xE1 and payload.startswith(b"Exif\0\0", start + 4):
            return _exif_turn(payload[start + 4 : end])
        start = end
    return UPRIGHT


def _plain_jpeg_size(payload: bytes) -> Size | None:
    """Return the size of a JPEG that simplejpeg can decode, or None for any other file."""
    if payload.startswith(_JPEG_START):
        with suppress(ValueError, KeyError):  # KeyError comes from rare kinds of subsampling.
            height, width, colours, _ = simplejpeg.decode_jpeg_header(payload)
            if colours in ("YCbCr", "Gray"):
                return check_size((int(width), int(height)))
    return None


def _reduced(size: Size, short_side: int) -> Size:
    """Return the smallest size to decode a JPEG at. libjpeg's other scales are slower than the full one."""
    factor = next((factor for factor in (8, 4, 2) if min(size) >= factor * short_side), 1)
    return math.ceil(size[0] / factor), math.ceil(size[1] / factor)


def _rgb(image: Image.Image) -> Image.Image:
    """Convert an image of any 8-bit mode to RGB, on a white background."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
