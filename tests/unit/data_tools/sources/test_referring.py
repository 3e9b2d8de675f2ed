"""The layouts of referring segmentation."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from data_tools.errors import UserError
from data_tools.generators import referred_shapes
from data_tools.media import pictures, rle
from data_tools.media.videos import Video
from tests.support import referring
from tests.support.datasets import encoded, pack, shard, video, write
from tests.support.helpers import picture

ROOT = Path("source")


def frames_of(sample):
    return [int(name[5:8]) for name in sample.frames]


def of_kind(dataset, kind):
    return [dataset[row] for row in dataset.groups[kind]]


def test_a_video_is_stored_once_and_windows_show_their_object():
    referring.expressions(ROOT, "train", {"long": 19, "short": 2}, sentences=4)
    dataset = pack("ref-youtube-vos", ROOT)
    assert dataset.manifest.records == 2 and dataset.manifest.attributes["classes"] == ["ape", "zebra"]
    windows = [
        (one.fields["id"], one.fields["expression"], frames_of(one)) for one in of_kind(dataset, "clips")
    ]
    first, second, last = (list(range(start, start + 8)) for start in (0, 8, 11))
    assert sorted(windows) == sorted(
        [("long", said, frames) for said in "02" for frames in (first, second, last)]
        + [("long", said, first) for said in "13"]
        + [("short", said, [0, 1]) for said in "0123"]
    )
    for sample in dataset:
        assert sample.fields["label"] == 2 - sample.fields["object"]
        assert len(sample.members) == 1 + 2 * len(sample.frames)
        for at, mask in zip(frames_of(sample), sample.read(sample.masks), strict=True):
            assert np.array_equal(pictures.decode_mask(mask), referring.objects_at(at))
    assert sorted(one.frame_count for one in of_kind(dataset, "videos")) == [2] * 4 + [19] * 4
    shard("verify", "out", "--decode")


def test_validation_leaves_out_test_videos_and_needs_no_masks():
    referring.expressions(ROOT, "valid", {"kept": 3, "tested": 3}, labelled=False)
    referring.expressions(ROOT, "test", {"tested": 3}, labelled=False)
    dataset = pack("ref-youtube-vos", ROOT, "--split=valid")
    assert list(dataset.groups) == ["videos"] and {one.fields["id"] for one in dataset} == {"kept"}
    assert dataset[0].fields["frame_names"] == ["00000", "00005", "00010"] and not dataset[0].masks
    with pytest.raises(UserError, match="pass --split with one of: test, valid"):
        pack("ref-youtube-vos", ROOT, out="other")


def test_held_out_videos_take_all_their_sentences_and_unpack_whole():
    referring.expressions(ROOT, "train", {f"v{at}": 10 + at for at in range(4)})
    shard("pack", "ref-youtube-vos", ROOT, "out", "--val=1", "--resize=16")
    shard("unpack", "out/val", "files")
    again = pack("table", "files/metadata.jsonl", out="again")
    assert len(again) == 2 and again.manifest.records == 1 and again[0].frame_count >= 10
    assert pictures.decode_mask(*again[0].read(again[0].masks[:1])).shape == (16, 20)


def test_davis_numbers_its_sentences_by_object_and_annotator():
    referring.expressions(ROOT, "valid", {"bike": 3}, sentences=8, labelled=False, davis=True)
    dataset = pack("ref-davis", ROOT, "--split=valid")
    assert [(one.fields["object"], one.fields["annotator"]) for one in dataset] == [
        (number, annotator) for number in (1, 2) for annotator in range(4)
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"exp": "The thing on the left, 0"', '"exp": " "', "video 'v': expression '0' has no sentence"),
        ('"obj_id": "1"', '"obj": 1', "no 'obj_id'; for a submission, pass --unlabelled"),
        ('"obj_id": "1"', '"obj_id": 0', "from 1 to 254, not '0'"),
        ('"obj_id": "', '"obj_id": "7', r"palette indices are \[0, 1, 2\]"),
        ('"00005"', '"00006"', "00006.jpg: No such file"),
        ('"frames"', '"pictures"', "'frames' must list"),
        ('"expressions": {', '"expressions": {"9": 1,', "'expressions' must hold an object"),
        ('"videos"', '"clips"', "has no 'videos'"),
        ("\n }\n}", "\n }", "invalid JSON"),
    ],
)
def test_bad_expressions_are_named(old, new, message):
    file = referring.expressions(ROOT, "train", {"v": 3})
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UserError, match=f"meta_expressions.json.*{message}"):
        pack("ref-youtube-vos", ROOT)


def test_refcoco_stores_an_image_once_for_all_files():
    files = [referring.refcoco(ROOT, name) for name in ("refcoco", "refcoco+")]
    shard("pack", "refcoco", *files, "both")
    assert json.loads(shard("info", "both", "--json")).items() >= {"samples": 12, "records": 3}.items()
    for sample in pack("refcoco", files[0], "--resize=16"):
        (instance,) = sample.fields["instances"]
        assert instance["bbox"][1::2] == [4, 6] and (instance["bbox"][0] > 9) == sample.fields[
            "caption"
        ].endswith("1")
    files[0].write_text(files[0].read_text().replace('"refcoco square 1"', '""', 1))
    with pytest.raises(UserError, match="images row 2: has no 'caption'"):
        pack("refcoco", files[0], out="other")


def test_refcoco_outlines_follow_a_turned_photo():
    file = referring.refcoco(ROOT, images=1)
    write(next(ROOT.glob("train2014/*")), encoded(Image.new("RGB", (40, 32)), "JPEG", orientation=6))
    assert [one.fields["instances"][0]["bbox"] for one in pack("refcoco", file)] == [
        [12, 4, 12, 12],
        [12, 20, 12, 12],
    ]


def test_a2d_keeps_the_frames_around_each_labelled_one():
    referring.a2d(ROOT)
    shard("pack", "a2d", ROOT, "both")
    assert [
        json.loads(shard("info", f"both/{split}", "--json"))["samples"] for split in ("train", "test")
    ] == [6, 3]
    dataset, decoded = pack("a2d", ROOT, "--split=train"), Video(video(24)).frames(range(24))
    assert dataset.manifest.skipped == {"a copy": 1, "listed in a2d_missed_videos.txt": 1}
    assert {one.fields["caption"] for one in dataset} == {"a bar", "a line, thin"}
    for sample in of_kind(dataset, "keyframes"):
        frame, key = sample.fields["frame"], sample.fields["key_frame"]
        assert (key, sample.frame_count) == {1: (1, 5), 14: (4, 8), 22: (4, 6)}[frame]
        for at, pixels in enumerate(sample.pictures(range(sample.frame_count)), frame - key):
            assert np.abs(pixels.astype(int) - decoded[at]).mean() < 1
        true = np.eye(48, 64) if sample.fields["instance"] else referring.objects_at(frame, (64, 48)) == 1
        assert np.array_equal(rle.decode(sample.fields["instances"][0]["segmentation"]), true)
    shard("preview", "out", "page.html")
    assert Path("page.html").read_text().count("<figure>") == 6


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.ones((48, 64)), r"'reMask' is \(1, 48, 64\)"),
        (h5py.ExternalLink("00015.h5", "reMask"), "no numbers of its own named 'reMask'"),
        (None, "not a readable HDF5 file"),
    ],
)
def test_bad_a2d_masks_are_named(masks, message):
    referring.a2d(ROOT)
    file = write(ROOT / "text_annotations/a2d_annotation_with_instances/two/00002.h5", "text")
    if masks is not None:
        with h5py.File(file, "w") as content:
            content["instance"], content["reMask"] = [0], masks
    with pytest.raises(UserError, match=f"two/00002.h5: .*{message}"):
        pack("a2d", ROOT, "--split=test")


def test_jhmdb_has_three_key_frames_in_each_video():
    file = referring.jhmdb(ROOT)
    write(
        file,
        "\ufeff" + file.read_text().replace(",", ";").replace("\n", "\r\n\r\n").replace("video_id", "Video"),
    )
    dataset = pack("jhmdb", ROOT)
    assert sorted((one.fields["id"], one.fields["frame"]) for one in dataset) == [
        *(("wave_1", at) for at in (3, 9, 15)),
        *(("wave_2", at) for at in (0, 2, 4)),
    ]
    for sample in dataset:
        frame, length = sample.fields["frame"], 18 if sample.fields["id"] == "wave_1" else 5
        assert sample.read([sample.frames[sample.fields["key_frame"]]]) == [
            picture((length, frame), kind="PNG")
        ]
        assert np.array_equal(
            rle.decode(sample.fields["instances"][0]["segmentation"]), referring.objects_at(frame) == 1
        )


def test_bad_jhmdb_files_are_named():
    referring.jhmdb(ROOT)
    masks = ROOT / "puppet_mask/wave/wave_2/puppet_mask.mat"
    for damage, message in [
        (lambda: savemat(masks, {"part_mask": np.ones((40, 32, 5))}), "masks are 32×40"),
        (lambda: savemat(masks, {"part_mask": "text"}), "has no 'part_mask'"),
        (lambda: write(masks, "text"), "not a readable MAT file"),
        (lambda: shutil.rmtree(ROOT / "Rename_Images/wave/wave_2"), "has a video 'wave_2'"),
    ]:
        damage()
        with pytest.raises(UserError, match=f"row 3: .*{message}"):
            pack("jhmdb", ROOT)


def test_real_clips_pack(shared):
    dataset = pack("ref-youtube-vos", shared / "data" / "video-masks")
    assert dataset.manifest.records == 4 and dataset.manifest.groups == {"clips": 21, "videos": 7}


def test_a_generated_sentence_fits_one_of_at_least_three_objects():
    for number in range(20):
        clip = referred_shapes.make_clip(str(number))
        sentences = [one["caption"] for one in clip.annotations]
        shown = {value for _, mask in clip.masks for value in np.unique(pictures.decode_mask(mask))}
        assert len(set(sentences)) == len(sentences) >= 3 and shown == set(range(len(sentences) + 1))
