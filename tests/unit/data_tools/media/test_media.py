import io
import struct
import zlib

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks

from data_tools.errors import BadSample
from data_tools.media import pictures, rle
from data_tools.media.videos import Video
from tests.support.datasets import encoded, video
from tests.support.helpers import picture

GREY = Image.new("RGB", (9, 7), (102, 102, 102))
DEEP = Image.fromarray(np.full((7, 9), 102 * 257, np.uint16))


@pytest.mark.parametrize(
    "payload",
    [
        *(encoded(GREY.convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")),
        *(encoded(GREY.convert(mode), "PNG") for mode in ("P", "RGBA", "LA")),
        *(encoded(GREY, kind) for kind in ("WEBP", "GIF", "BMP", "TIFF")),
        *(encoded(DEEP, kind) for kind in ("PNG", "TIFF")),
        encoded(GREY, "JPEG", progressive=True),
        encoded(GREY, "JPEG") + b"a phone's trailer",
        encoded(GREY, "JPEG", exif=b"Exif\0\0nonsense"),
        encoded(GREY, "JPEG").replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    ],
    ids=lambda payload: "",
)
def test_every_kind_of_picture_becomes_the_same_rgb(payload):
    pixels = pictures.decode(pictures.checked(payload)[1])
    assert pixels.shape == (7, 9, 3) and pixels.flags.writeable
    assert np.abs(pixels.astype(int) - 102).max() <= 2


def test_real_exif_is_read_as_pillow_does(shared):
    paths = sorted((shared / "data" / "imagenet-sample").glob("*/*/*"))
    assert sum(any(pictures.header(path.read_bytes()).turn) for path in paths) == 1
    for path in paths:
        assert np.array_equal(
            pictures.decode(path.read_bytes()), ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        )


@pytest.mark.parametrize(("order", "mark"), [("<", b"II"), (">", b"MM")])
def test_exif_in_either_byte_order(order, mark):
    exif = (
        b"Exif\0\0"
        + mark
        + struct.pack(f"{order}HIH HHII HHIH6x", 42, 8, 2, 0x0100, 4, 1, 9, 0x0112, 3, 1, 6)
    )
    assert pictures.decode(encoded(GREY, "JPEG", exif=exif)).shape == (9, 7, 3)


def test_transparent_pixels_are_white():
    assert (pictures.decode(encoded(Image.new("RGBA", (2, 2), (9, 9, 9, 0)))) == 255).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(9))
def test_pixels_are_pillows_turned_upright(kind, orientation):
    payload = encoded(Image.open(io.BytesIO(picture(0))), kind, orientation)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(payload)))
    assert np.array_equal(pictures.decode(payload), expected)
    assert pictures.header(payload).size == expected.size


@pytest.mark.parametrize(
    "payload", [b"", b"text", b"%!PS-Adobe-3.0", picture(0)[:700], picture(0, kind="PNG")[:200]]
)
@pytest.mark.parametrize("read", [pictures.decode, pictures.checked])
def test_cut_and_foreign_bytes_are_a_bad_sample(read, payload):
    with pytest.raises(BadSample):
        read(payload)


@pytest.mark.parametrize("side", [9000, 60_000])
def test_an_oversized_picture_is_refused_from_its_header(side):
    jpeg = picture(0).replace(struct.pack(">BHH", 8, 32, 40), struct.pack(">BHH", 8, side, side))
    chunk = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png = picture(0, kind="PNG")
    for payload in (jpeg, png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]):
        with pytest.raises(BadSample, match="over the limit of 64,000,000 pixels"):
            pictures.checked(payload)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=70)))
def test_both_forms_of_rle_agree_with_pycocotools(mask):
    theirs = coco_masks.encode(np.asfortranarray(mask.astype(np.uint8)))
    assert np.array_equal(rle.decode({**theirs, "counts": theirs["counts"].decode()}), mask)
    assert coco_masks.frPyObjects(rle.encode(mask), *mask.shape) == theirs
    assert np.array_equal(rle.decode(rle.encode(mask)), mask)


@pytest.mark.parametrize(
    "counts", ["22", "99", "", "4é", "o", "o" * 20 + "0", [5, -1], [1.5, 2.5], None, [10**30]]
)
def test_runs_that_do_not_fill_their_mask_are_refused(counts):
    with pytest.raises(BadSample, match="RLE"):
        rle.decode({"size": [2, 2] if counts != "22" else [4, 4], "counts": counts})


def every_frame(payload):
    with av.open(io.BytesIO(payload)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


VIDEOS = {
    "mp4": video(),
    "mkv": video(container="matroska"),
    "avi": video(container="avi"),
    "mov": video(container="mov", codec="mpeg4"),
}


@given(
    st.sampled_from(list(VIDEOS)), st.lists(st.lists(st.integers(0, 23), max_size=5), min_size=1, max_size=2)
)
def test_seeking_gives_the_frames_that_decoding_everything_does(extension, requests):
    opened, expected = Video(VIDEOS[extension]), every_frame(VIDEOS[extension])
    assert (opened.extension, len(opened), opened.size) == (extension, 24, (64, 48))
    for positions in requests:
        assert np.array_equal(opened.frames(positions), [expected[at] for at in positions])


def test_only_the_packets_from_the_last_keyframe_are_decoded():
    opened = Video(VIDEOS["mp4"])
    for packet in opened._decoder._packets[:20]:
        packet.update(b"\xff" * packet.size)
    assert np.array_equal(opened.frames([22])[0], every_frame(VIDEOS["mp4"])[22])
    with pytest.raises(BadSample):
        opened.frames([5])


def test_a_phones_rotation_is_applied():
    (frame,) = Video(video(rotation=-90)).frames([0])
    assert frame.shape == (64, 48, 3)
    assert frame[2, -2].min() > 200  # The top left corner, turned clockwise.


def test_real_videos_seek_exactly(shared):
    for path in ("msrvtt-videos/video7013.mp4", "touch/gelsight-mini-markers/mini_example.avi"):
        payload = (shared / "data" / path).read_bytes()
        expected, positions = every_frame(payload), [0, 57, 58, 190, 218]
        assert len(Video(payload)) == len(expected)
        assert np.array_equal(Video(payload).frames(positions), [expected[at] for at in positions])


def test_cut_videos_and_playlists_are_refused(tmp_path):
    with (
        av.open(io.BytesIO(VIDEOS["mp4"])) as old,
        av.open(tmp_path / "v.mp4", "w", options={"movflags": "faststart"}) as new,
    ):
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in filter(lambda packet: packet.size, old.demux()):
            packet.stream = stream
            new.mux(packet)
    index_first = (tmp_path / "v.mp4").read_bytes()
    assert len(Video(index_first)) == 24
    for payload in (index_first[:-100], VIDEOS["mp4"][:-900], b"ffconcat version 1.0\nfile v.mp4\n"):
        with pytest.raises(BadSample):
            Video(payload)
