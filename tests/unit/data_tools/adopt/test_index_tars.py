import gzip
import json
import os
import pickle
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from data_tools.errors import UserError
from data_tools.reader import Dataset
from tests.support.datasets import by_id, files_in, pack, shard, tar_of, video, write
from tests.support.helpers import picture

KEYS = ["a", "v1.0/deep/b", "é/" + "long" * 22 + "/" + "c" * 60]
MEMBERS = {
    f"{key}.{name}": content
    for at, key in enumerate(KEYS)
    for name, content in (("jpg", picture(at)), ("txt", f"text {at}\n"))
}
FRAMES = {key: [picture(at)] for at, key in enumerate(KEYS)}


def index(source, *options, out="out"):
    shard("index", source, out, *options)
    return Dataset(out)


def repack(source, *options, out="out"):
    return pack("webdataset", source, *options, out=out)


both_ways = pytest.mark.parametrize("read", [index, repack])


@both_ways
@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_each_tar_format_with_nested_and_long_names(read, kind):
    before = tar_of("in/0.tar", {"._a.jpg": "junk", **MEMBERS}, kind).read_bytes()
    dataset = read("in")
    assert by_id(dataset) == FRAMES and by_id(dataset, "caption")[KEYS[2]] == "text 2"
    assert files_in("in") == {"0.tar": before} and "match" in shard("verify", "out", "--decode")


def test_img2dataset_output_is_adopted_in_its_own_folder():
    import webdataset

    Path("in").mkdir()
    for number in range(3):
        write(f"in/0000{number}_stats.json", "{}")
        with webdataset.TarWriter(f"in/0000{number}.tar") as tar:
            meta = {"url": "u", "status": "success", "caption": "old", "meta": {"score": number}}
            tar.write(
                {"__key__": f"0000{number}0000", "jpg": picture(number), "txt": f"c{number}", "json": meta}
            )
    before = files_in("in")
    index("in/{00000..00001}.tar", out="in")
    index("in/*.tar", "--field=score=json:meta.score", "--overwrite", out="in")
    with pytest.raises(UserError, match="this command's input"):
        repack("in", "--overwrite", out="in")
    Path("in").rename("moved")
    assert by_id(Dataset("moved"), "caption", "score", "url") == {
        f"0000{at}0000": (f"c{at}", at, "u") for at in range(3)
    }
    assert before.items() <= files_in("moved").items()


@both_ways
def test_a_tar_of_a_folder_with_scattered_members_and_hard_links(read):
    for name, content in MEMBERS.items():
        write(f"files/{name}", content)
    os.link("files/a.jpg", "files/same.jpg")
    write("files/same.txt", "linked")
    names = sorted((f"./{name}" for name in files_in("files")), key=lambda name: (name[-3:], name))
    subprocess.run(["tar", "-cf", "0.tar", "-C", "files", *names], check=True)
    assert by_id(read("0.tar")) == {**FRAMES, "same": FRAMES["a"]}
    assert "match" in shard("verify", "out")


@both_ways
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            ["cat.1.jpg", "cat.1.txt", "cat.2.jpg", "cat.2.txt", "dog.1.jpg", "dog.1.txt"],
            {"cat.1": 1, "cat.2": 1, "dog.1": 1},
        ),
        (["img.001.jpg", "img.002.jpg"], {"img.001": 1, "img.002": 1}),
        (["a.f10.jpg", "a.f2.jpg", "a.txt", "b.f2.jpg", "b.txt"], {"a": 2, "b": 1}),
        (["a.left.jpg", "a.right.jpg", "b.left.jpg", "b.right.jpg"], {"a": 2, "b": 2}),
        (["a.JPG", "a.depth.png", "a.seg.png", "b.JPG", "b.depth.png", "b.seg.png"], {"a": 1, "b": 1}),
    ],
)
def test_dots_in_keys_are_told_from_dots_in_member_names(read, names, expected):
    tar_of("0.tar", {name: "text" if name.endswith("txt") else picture(0) for name in names})
    assert {name: len(frames) for name, frames in by_id(read("0.tar")).items()} == expected


@both_ways
def test_members_are_mapped_and_no_pickle_is_run(read, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    members = {
        "a.mp4": video(),
        "a.en.txt.gz": gzip.compress(b"hello"),
        "a.cls": "7\n",
        "a.pkl": pickle.dumps(Payload()),
    }
    tar_of("0.tar", {**members, "a.json": json.dumps({"annotations": [1], "alt": ["x", "y"]})})
    (sample,) = read("0.tar", "--field=title=en.txt.gz", "--field=caption=json:alt", "--key-ends=first-dot")
    assert sample.fields == {
        "id": "a",
        "title": "hello",
        "label": 7,
        "caption": "x",
        "annotations": [1],
        "alt": ["x", "y"],
    }
    assert sample.frame_count == 24 and sample.read(["pkl"]) == [members["a.pkl"]]
    with pytest.raises(UserError, match="the pkl member cannot be read"):
        read("0.tar", "--field=x=pkl", out="other")
    (
        shard("verify", "out", "--decode"),
        shard("preview", "out"),
        shard("info", "out"),
        shard("unpack", "out", "files"),
    )
    assert not Path("ran").exists()


def test_chosen_frames_win_over_a_video_and_paths_lead_into_lists():
    tar_of(
        "0.tar", {"a.mp4": video(), "a.jpg": picture(0), "a.json": '{"said": [{"text": "x"}, {"text": "y"}]}'}
    )
    (sample,) = index("0.tar", "--field=frames=jpg", "--field=caption=json:said.1.text")
    assert (sample.group, sample.frames, sample.fields["caption"]) == ("stills", ["jpg"], "y")


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz"])
def test_compressed_tars_are_refused_by_index_and_repacked(kind):
    tar_of("in/0.tar", MEMBERS)
    tar_of("in/1.tar", MEMBERS, mode=f"w:{kind}")
    with pytest.raises(UserError, match=r"1.tar: is compressed with .*`ds-shard pack webdataset`"):
        index("in", out="indexed")
    dataset = repack("in")
    assert by_id(dataset) == FRAMES and len(dataset) == 6
    assert sorted(files_in("out")) == [
        "index-members.npy",
        "index-rows.npy",
        "manifest.json",
        "shard-000000.tar",
    ]


def damaged(change):
    whole = tar_of(
        "whole.tar",
        [
            (f"{at}.{name}", content)
            for at in range(4)
            for name, content in (("jpg", picture(at)), ("txt", "t"))
        ],
    )
    with tarfile.open(whole) as tar:
        last = tar.getmember("3.jpg").offset
    return write("0.tar", change(whole.read_bytes(), last))


@both_ways
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data, last: data[: last + 700], "is cut short at byte .*, inside 3.jpg"),
        (lambda data, last: data[: last + 100], "is cut short at byte .*, after 2.txt"),
        (lambda data, last: data[:last], "is cut short at byte .*, after 2.txt"),
        (
            lambda data, last: data[:last] + b"x" * 512 + data[last + 512 :],
            "is damaged near byte .*, after 2.txt",
        ),
        (
            lambda data, last: data[:last] + bytes(512) + data[last + 512 :],
            "is damaged near byte .*, after 2.txt",
        ),
    ],
    ids=["in-member", "in-header", "between-members", "bad-header", "zeroed-header"],
)
def test_a_damaged_tar_is_never_taken_for_a_short_one(read, change, message):
    with pytest.raises(UserError, match=f"0.tar: {message}"):
        read(damaged(change))
    assert sorted(by_id(read("0.tar", "--skip-bad=1"))) == ["0", "1"]
    assert "match" in shard("verify", "out")


def test_a_cut_gzip_stream_is_reported():
    with pytest.raises(UserError, match=r"0.tar: .*cut short"):
        repack(damaged(lambda data, _: gzip.compress(data)[:-200]))


@both_ways
@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([("x.jpg", picture(0)[:-30]), ("x.txt", "t")], "its jpg member is unusable"),
        ([("x.jpg", picture(0))], "has no caption"),
        ([("x.txt", "t")], "has no frames"),
        ([("x.jpg", picture(0)), ("x.txt", "t"), ("x.txt", "u")], "its txt member comes twice"),
        (
            [("x.jpg", picture(0)), ("x.txt", "t"), ("x.json", "[" * 99 + "]" * 99)],
            "its JSON: nested more than 32",
        ),
        (
            [("x.jpg", picture(0)), ("x.txt.gz", gzip.compress(bytes(17 << 20)))],
            "the txt.gz member .* over the 16 MiB",
        ),
    ],
    ids=["cut", "no-caption", "no-picture", "duplicate", "nesting", "bomb"],
)
def test_a_bad_sample_is_named_and_may_be_skipped(read, extra, message):
    tar_of("0.tar", [*MEMBERS.items(), *extra])
    with pytest.raises(UserError, match=f"0.tar, key x: {message}"):
        read("0.tar")
    assert by_id(read("0.tar", "--skip-bad=1")) == FRAMES


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("pipe:touch ran", [], "never run"),
        ("simplecache::file://0.tar", [], "never run"),
        ("{0..1}.tar", [], "1.tar: no tar found"),
        ("{0..1.tar", [], "braces do not match"),
        ("{0,0}.tar", [], "is named twice"),
        ("notes.txt", [], "is not a tar"),
        (
            "0.tar",
            ["--field=caption=text"],
            r"key a: has no caption, only \['jpg', 'txt'\]",
        ),
    ],
)
def test_mistakes_are_named(source, options, message):
    tar_of("0.tar", MEMBERS)
    write("notes.txt", "notes")
    with pytest.raises(UserError, match=message):
        index(source, *options)
    assert not Path("ran").exists()


def test_borrowed_tars_are_never_replaced():
    shutil.copy(tar_of("0.tar", MEMBERS), write("in/shard-000000.tar", ""))
    index("in", out="in")
    for arguments in (["pack", "webdataset", "0.tar"], ["subset", "in", "--where=caption"]):
        with pytest.raises(UserError):
            shard(*arguments, "in", "--overwrite")
    assert by_id(Dataset("in")) == FRAMES
