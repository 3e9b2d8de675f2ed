"""Clips that are animations or less usual videos, and masks on only some of their frames."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_tools.errors import UserError
from data_tools.media import pictures
from data_tools.reader import Dataset
from ds_train.engines.video_seg.config import Inputs
from ds_train.engines.video_seg.data import load_example
from ds_train.engines.video_seg.scenes import load_scene
from tests.support import referring
from tests.support.datasets import by_id, encoded, pack, shard, tar_of, video, write
from tests.support.helpers import picture

REDS = [30 * number for number in range(8)]


def animation(kind="GIF"):
    first, *rest = (Image.new("RGB", (32, 32), (red, 0, 0)) for red in REDS)
    return encoded(first, kind, save_all=True, append_images=rest, duration=100, lossless=True, quality=100)


def reds(sample):
    return [frame[..., 0].mean() for frame in sample.pictures(range(sample.frame_count))]


def mask_values(sample):
    return [int(pictures.decode_mask(mask).max()) for mask in sample.read(sample.masks)]


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF", "TIFF"])
def test_an_animation_is_a_clip_with_every_frame(kind):
    write(f"in/a.{kind}", animation(kind))
    (whole,) = pack("imagefolder", "in")
    assert whole.group == "clips" and np.allclose(reds(whole), REDS, atol=3)
    (cut,) = pack("table", write("t.csv", f"video\nin/a.{kind}\n"), "--frames=2", "--decode", out="cut")
    assert np.allclose(reds(cut), [60, 180], atol=3)


def test_an_animation_among_pictures_is_a_picture(caplog):
    write("in/a.gif", animation())
    assert pack("table", write("t.csv", "image\nin/a.gif\n"), out="named")[0].group == "stills"
    for number in range(2):
        write(f"in/{number}.jpg", picture(number))
    assert list(pack("imagefolder", "in", "--resize=16").groups) == ["stills"]
    assert "first frame of animations like in/a.gif" in caplog.text
    write("in/v.mp4", video(2))
    assert len(pack("imagefolder", "in", out="mixed").groups["clips"]) == 2


def test_tars_of_animations_are_clips():
    tar = tar_of("a.tar", {"0.gif": animation(), "0.txt": "red"})
    shard("index", tar, "adopted")
    assert reds(Dataset("adopted")[0]) == reds(pack("webdataset", tar)[0]) == REDS


def test_a_touch_recording_may_be_an_animation():
    write("a.gif", animation())
    dataset = pack("touch", write("t.csv", "touch,sensor,item\na.gif,digit,mug\n"))
    assert np.allclose(sorted(reds(dataset[row])[0] for row in dataset.groups["stills"]), REDS, atol=3)


def test_a_cut_animation_is_a_bad_row():
    write("a.gif", animation()[:-30])
    with pytest.raises(UserError, match=r"a.gif: the (animation is cut short|picture does not decode)"):
        pack("table", write("t.csv", "video\na.gif\n"))


@pytest.mark.parametrize(
    ("name", "container", "codec"),
    [
        ("a.mpg", "mpeg", "mpeg1video"),
        ("a.ts", "mpegts", "libx264"),
        ("a.flv", "flv", "flv"),
        ("a.wmv", "asf", "wmv2"),
    ],
)
def test_older_containers_are_videos(name, container, codec):
    write(f"in/{name}", video(12, container, codec))
    (sample,) = pack("imagefolder", "in", "--decode")
    bars = [int(np.argmax(frame[4, :, 0] > 150)) for frame in sample.pictures([11, 3])]
    assert (sample.frame_count, bars) == (12, [22, 6])


def clip_with_masks(*numbers, prefix="", size=(40, 32)):
    for number in range(6):
        write(f"clip/{number:03d}.jpg", picture(number))
    for number in numbers:
        write(f"masks/{prefix}{number:03d}.png", encoded(Image.new("L", size, number + 1)))
    return write("t.csv", "frames,mask,caption\nclip,masks,it\n")


@pytest.mark.parametrize("prefix", ["", "mask_"])
def test_masks_on_some_frames_are_matched_by_name(prefix):
    (sample,) = pack("table", clip_with_masks(1, 4, prefix=prefix), "--resize=16")
    assert (sample.frame_count, sample.fields["mask_frames"], mask_values(sample)) == (6, [1, 4], [2, 5])
    shard("preview", "out", "p.html")
    assert Path("p.html").read_text().count("<svg") == 2 and 'alt="frame 4"' in Path("p.html").read_text()
    shard("unpack", "out", "files")
    (again,) = pack("imagefolder", "files", out="again")
    assert (again.fields, mask_values(again)) == (sample.fields, [2, 5])


def test_as_many_masks_as_frames_are_not_shifted():
    with pytest.raises(UserError, match=r"006.png: no frame has this mask's name"):
        pack("table", clip_with_masks(*range(1, 7)))


def test_a_video_has_masks_that_are_named_by_frame():
    clip_with_masks(0, 5, 10, size=(64, 48))
    write("v.mp4", video(12))
    table = write("t.jsonl", json.dumps({"video": "v.mp4", "mask": "masks"}))
    assert by_id(pack("table", table), "mask_frames") == {"v.mp4": [0, 5, 10]}
    (cut,) = pack("table", table, "--frames=2", out="cut")
    assert mask_values(cut) == [1, 11] and np.argmax(cut.pictures([1])[0][4, :, 0] > 150) == 20
    Path("masks/000.png").unlink()
    with pytest.raises(UserError, match="starting with frame 0"):
        pack("table", table, out="unsure")


def test_video_segmentation_uses_the_frames_that_have_masks():
    referring.expressions(Path("source"), "train", {"v": 6}, sentences=1)
    for frame in (0, 10, 25):
        Path(f"source/train/Annotations/v/{frame:05d}.png").unlink()
    dataset = pack("ref-youtube-vos", "source", "--window=2")
    (whole,) = (dataset[row] for row in dataset.groups["videos"])
    assert (whole.frame_count, whole.fields["mask_frames"]) == (6, [1, 3, 4])
    assert [dataset[row].frames for row in dataset.groups["clips"]] == [
        ["frame001.jpg", "frame003.jpg"],
        ["frame003.jpg", "frame004.jpg"],
    ]
    inputs = Inputs(frames=3, short_side=32, long_side=40)
    scene = load_scene(whole, inputs)
    assert np.array_equal(scene.frames, whole.pictures([1, 3, 4]))
    assert np.array_equal(
        list(map(pictures.decode_mask, scene.masks)), list(map(referring.objects_at, (1, 3, 4)))
    )

    table = write("t.csv", "frames,mask,caption,object\ntrain/JPEGImages/v,train/Annotations/v,it,1\n")
    (clip,) = pack("table", table, "--root=source", out="listed")
    example = load_example(clip, inputs, np.random.default_rng(0), training=False)
    assert np.array_equal(example.frames, scene.frames)
    assert np.array_equal(example.masks, [referring.objects_at(frame) == 1 for frame in (1, 3, 4)])
