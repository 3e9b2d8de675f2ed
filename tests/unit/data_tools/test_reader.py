import os
import tarfile

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from data_tools.errors import UserError
from data_tools.generators import moving_shapes
from data_tools.media.pictures import decode
from data_tools.reader import Dataset
from data_tools.shards import shard_files
from data_tools.shards.record import Record
from tests.support.helpers import dataset_of, record


@given(
    st.lists(
        st.tuples(st.text(), st.lists(st.binary(max_size=1500), min_size=1, max_size=5)),
        min_size=1,
        max_size=6,
    ),
    st.data(),
)
def test_any_members_read_back_by_offset_and_by_tarfile(tmp_path_factory, contents, data):
    records = [
        Record({"id": at, "text": text}, [("bin", frame) for frame in frames])
        for at, (text, frames) in enumerate(contents)
    ]
    dataset = dataset_of(tmp_path_factory.mktemp("any") / "d", records, shard_records=2)
    assert sorted(sample.fields["id"] for sample in dataset) == list(range(len(records)))
    for sample in dataset:
        text, frames = contents[sample.fields["id"]]
        chosen = data.draw(st.lists(st.integers(0, len(frames) - 1), max_size=6))
        assert sample.fields["text"] == text
        assert sample.read([sample.frames[at] for at in chosen]) == [frames[at] for at in chosen]
        place = sample.locate()
        with tarfile.open(place["shard"]) as tar:
            assert tar.extractfile(f"{place['key']}.frame000.bin").read() == frames[0]


def test_a_caption_with_half_an_emoji_reads_back(tmp_path):
    assert dataset_of(tmp_path / "d", [record(0, caption="cut \ud83d")])[0].fields["caption"] == "cut \ud83d"


def test_the_manifest_has_true_sizes_and_checksums(clips):
    manifest = Dataset(clips / "train").manifest
    assert (len(manifest.shards), len(manifest.index)) == (4, 2)
    for file in manifest.shards + manifest.index:
        content = (clips / "train" / file.name).read_bytes()
        assert (file.bytes, file.xxh128) == (len(content), xxhash.xxh128_hexdigest(content))


def test_few_shards_stay_open(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_files, "MAX_OPEN_FILES", 3)
    dataset = dataset_of(tmp_path / "d", [record(at) for at in range(12)], shard_records=1)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert len({sample.fields["id"] for sample in dataset}) == 12
    assert len(os.listdir("/dev/fd")) <= before + 3  # noqa: PTH208


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest.json", None, "not a dataset"),
        ("manifest.json", b"{", "manifest.json: damaged manifest"),
        ("manifest.json", b'{"format": "ds-shard dataset", "version": 99}', "version 99 is newer"),
        ("index-rows.npy", b"\x93NUMPY", "index-rows.npy: damaged index"),
        ("shard-000000.tar", None, "shard-000000.tar: this shard is missing"),
        ("shard-000000.tar", b"cut", "shard-000000.tar: has 3 bytes"),
    ],
)
def test_a_damaged_dataset_names_its_file(tmp_path, name, content, message):
    path = dataset_of(tmp_path / "d", [record(0)]).path / name
    path.unlink()
    if content:
        path.write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        _ = Dataset(path.parent)[0].fields
    assert type(caught.value) is UserError  # A storage fault must not pass for one bad sample.


def test_generated_captions_describe_their_frames(clips):
    agreed = []
    for sample in Dataset(clips / "val"):
        frames = [np.asarray(decode(payload), float) for payload in sample.read(sample.frames)]
        for phrase in sample.fields["caption"].split(" and "):
            _, colour, _, _, direction = phrase.split()
            near = [
                np.argwhere(np.abs(frame - moving_shapes.COLOURS[colour]).max(-1) < 40) for frame in frames
            ]
            down, right = np.median(near[-1], axis=0) - np.median(near[0], axis=0)
            agreed.append(np.dot((right, down), moving_shapes.DIRECTIONS[direction]) > 8)
    assert np.mean(agreed) > 0.9  # One shape can hide the other.


def test_generated_splits_share_no_clip(clips):
    train, val = (
        {sample.read(sample.frames)[0] for sample in Dataset(clips / split)} for split in ("train", "val")
    )
    assert (len(train), len(val), len(train & val)) == (200, 22, 0)


def test_a_lanes_shards_all_stay_open(tmp_path, monkeypatch):
    dataset = dataset_of(tmp_path / "d", [record(at) for at in range(140)], shard_records=1)
    first_pass = [sample.fields for sample in dataset]
    monkeypatch.setattr(shard_files.ShardFiles, "_open_shard", None)
    assert [sample.fields for sample in dataset] == first_pass
