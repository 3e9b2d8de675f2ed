import os
from pathlib import Path

import pytest

from data_tools.errors import UserError
from data_tools.reader import Dataset
from tests.support.datasets import by_id, pack, shard, video, write
from tests.support.helpers import picture

FILES = {
    "cat/a.jpg": picture(0),
    "cat/deeper/b.v2.JPEG": picture(1),
    "chien é/猫 'c'.jpg": picture(2, kind="PNG"),
    "chien é/a.jpg": picture(3),
}


@pytest.fixture
def folder():
    for name, content in FILES.items():
        write(f"in/{name}", content)
    return "in"


def test_classes_come_from_folders_and_bytes_are_kept(folder, caplog):
    for name in (".DS_Store", "cat/._a.jpg", ".ipynb_checkpoints/a.jpg", "cat/Thumbs.db", "cat/notes.pdf"):
        write(f"in/{name}", "junk")
    Path("in/cat/loop").symlink_to("..")
    dataset = pack("imagefolder", folder)
    assert by_id(dataset) == {name: [content] for name, content in FILES.items()}
    assert by_id(dataset, "class", "label")["chien é/a.jpg"] == ("chien é", 1)
    assert dataset.manifest.attributes == {"classes": ["cat", "chien é"]}
    assert sorted(dataset.manifest.members) == ["frame000.jpg", "frame000.png", "json"]
    assert dataset.manifest.skipped == {"not a picture or video": 1} and "notes.pdf" in caplog.text


def test_a_name_that_is_not_utf8_survives():
    write(name := os.fsdecode(b"in/caf\xe9.jpg"), picture(0))
    assert by_id(pack("imagefolder", "in")) == {name[3:]: [picture(0)]}


def test_splits_share_their_labels():
    for name in ("train/a/1.jpg", "train/b/1.jpg", "val/b/1.jpg"):
        write(f"in/{name}", picture(0))
    shard("pack", "imagefolder", "in", "out")
    assert by_id(Dataset("out/val"), "label") == {"b/1.jpg": 1}
    assert by_id(pack("imagefolder", "in/val", "--classes=out/train", out="alone"), "label") == {"b/1.jpg": 1}
    write("names.txt", "\ufeffb\r\n\r\nz\r\n")
    with pytest.raises(UserError, match=r"a/1.jpg: the class 'a' is not among --classes"):
        pack("imagefolder", "in/train", "--classes=names.txt", out="listed")


@pytest.mark.parametrize("held_out", ["validate", "Validation", "test"])
def test_splits_are_not_taken_for_classes(held_out):
    for name in ("train/a/1.jpg", "train/b/1.jpg", f"{held_out}/b/1.jpg"):
        write(f"in/{name}", picture(0))
    shard("pack", "imagefolder", "in", "out")
    assert by_id(Dataset(f"out/{held_out}"), "label") == {"b/1.jpg": 1}


def test_captions_beside_the_files():
    write("in/a.jpg", picture(0))
    write("in/a.txt", "\ufeffa cat\r\n")
    write("in/b.jpg", picture(1))
    with pytest.raises(UserError, match=r"in/b.jpg: has no caption in b.txt"):
        pack("imagefolder", "in", "--captions")
    assert by_id(pack("imagefolder", "in", "--captions", "--skip-bad=1"), "caption", "label") == {
        "a.jpg": ("a cat", None)
    }


def test_videos_are_kept_or_become_frames():
    original = video()  # x264 does not always encode the same frames to the same bytes.
    write("in/run/a.MP4", original)
    (kept,) = pack("imagefolder", "in")
    (cut,) = pack("imagefolder", "in", "--frames=3", "--resize=24", out="cut")
    assert kept.read(["video.mp4"]) == [original] and kept.frame_count == 24
    assert (kept.group, cut.group, cut.frame_count) == ("clips", "clips", 3)
    for small, whole in zip(cut.pictures(range(3)), kept.pictures([4, 12, 20]), strict=True):
        assert small.shape == (24, 32, 3)
        assert abs(small.astype(int) - whole[::2, ::2]).mean() < 5
    with pytest.raises(UserError, match="add --frames N"):
        pack("imagefolder", "in", "--resize=24", out="resized")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.jpg", picture(0)[:-30], "does not decode"),
        ("x.png", b"", "not a JPEG"),
        ("x.mp4", b"<html>", "not an MP4"),
        ("x.mp4", video()[:900], "video"),
    ],
    ids=["cut", "empty", "page", "cut-video"],
)
def test_a_bad_file_is_named_and_skipping_lists_it(folder, name, content, message):
    write(f"in/cat/{name}", content)
    with pytest.raises(UserError, match=f"^in/cat/{name}: [^/]*{message}"):
        pack("imagefolder", folder)
    assert not Path("out").exists()
    assert by_id(pack("imagefolder", folder, "--skip-bad=1")).keys() == FILES.keys()
    assert f"in/cat/{name}" in Path("out/skipped.jsonl").read_text()


def test_a_pipe_is_never_opened(folder):
    os.mkfifo("in/cat/x.jpg")
    with pytest.raises(UserError, match="not a regular file"):
        pack("imagefolder", folder)


def test_decoding_finds_damage_that_is_not_a_cut(folder):
    whole = picture(0, kind="PNG")
    write("in/cat/x.png", whole[:100] + bytes(50) + whole[150:])
    assert len(pack("imagefolder", folder)) == 5
    with pytest.raises(UserError, match=r"x.png: the picture does not decode"):
        pack("imagefolder", folder, "--decode", out="checked")
