import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image
from rasterio.io import MemoryFile

from data_tools.errors import BadSample
from data_tools.media import pictures
from tests.support.datasets import as_stored, by_id, encoded, pack, write
from tests.support.helpers import picture

RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)
COLOURS = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=-1)
KINDS = {"avif": "AVIF", "ppm": "PPM", "jp2": "JPEG2000", "tga": "TGA", "pcx": "PCX", "qoi": "QOI"}


def deep_png(values):
    """Pillow writes no 16-bit colour."""
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[-1]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 16, 16, 16, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_ppm(values):
    return b"P%d 16 16 65535\n" % (5 if values.shape[-1] == 1 else 6) + values.astype(">u2").tobytes()


def deep_tiff(values, **options):
    bands = values.shape[-1]
    options["photometric"] = "RGB" if bands == 3 else "MINISBLACK"
    with MemoryFile() as file, warnings.catch_warnings(action="ignore"):
        with file.open(driver="GTiff", width=16, height=16, count=bands, dtype="uint16", **options) as tiff:
            tiff.write(values.transpose(2, 0, 1))
        return file.read()


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_16_bit_file_decodes_by_the_bits_that_it_uses(bits):
    for shallow in (RAMP[..., None], COLOURS):
        values = shallow << (bits - 8)
        for payload in (
            deep_png(values),
            deep_ppm(values),
            deep_tiff(values),
            deep_tiff(values, compress="lzw"),
        ):
            assert (pictures.decode(payload) == shallow).all()


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_12_bits_with_alpha(opaque):
    alpha = np.full((16, 16), opaque, np.uint16)
    assert (pictures.decode(deep_png(np.dstack([COLOURS << 4, alpha]))) == COLOURS).all()
    assert pictures.decode(deep_png(np.dstack([RAMP << 4, alpha])))[-1].min() >= 240


def test_a_folder_of_rarer_formats_is_packed_whole():
    image = Image.new("RGB", (9, 7), (200, 100, 50))
    for extension, kind in KINDS.items():
        write(f"in/0.{extension}", encoded(image, kind))
    dataset = pack("imagefolder", "in")
    assert len(by_id(dataset)) == len(KINDS)
    for sample in dataset:
        assert sample.frames == [f"frame000.{sample.fields['id'][2:]}"]
        assert np.abs(sample.pictures([0])[0] - np.array([200, 100, 50])).max() <= 3


def test_an_avif_is_turned_upright():
    upright = Image.open(io.BytesIO(picture(0)))
    payload = encoded(as_stored(upright, 6), "AVIF", 6, quality=100, subsampling="4:4:4")
    assert np.abs(pictures.decode(payload).astype(int) - upright).mean() < 3


@pytest.mark.parametrize("kind", [*KINDS.values(), "EPS"])
def test_a_cut_file_is_a_bad_sample(kind):
    payload = encoded(Image.open(io.BytesIO(picture(0))), kind)
    with pytest.raises(BadSample):
        pictures.checked(payload[: len(payload) // 2])


@pytest.mark.parametrize(
    ("short_side", "shape"),
    [(None, (403, 301)), (151, (403, 301)), (150, (202, 151)), (64, (101, 76)), (8, (51, 38))],
)
def test_a_jpeg_is_reduced_only_as_far_as_its_short_side_allows(short_side, shape):
    upright = Image.fromarray(COLOURS.astype(np.uint8)).resize((301, 403), Image.Resampling.BICUBIC)
    pixels = pictures.decode(encoded(as_stored(upright, 8), "JPEG", 8, quality=95), short_side)
    assert pixels.shape == (*shape, 3)
    assert np.abs(pixels.astype(int) - upright.resize(shape[::-1], Image.Resampling.BOX)).mean() < 3
