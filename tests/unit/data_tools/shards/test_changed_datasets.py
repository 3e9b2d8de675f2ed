"""A damaged index, and a dataset that changes under its reader, are refused, and give no other samples."""

import os
import pickle
import shutil
from pathlib import Path

import pytest

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset
from data_tools.shards import index_table
from data_tools.shards.record import Record
from tests.support.helpers import dataset_of, flip_byte
from tests.support.servers import web_server

INDEX = ["index-rows.npy", "index-members.npy"]


def twin(folder, shade, shard_records=8, **options):
    """Datasets of two shades have files of equal sizes, and differ only in their pictures."""
    records = [Record({"id": f"{at:02}"}, [("bin", b"%s %02d" % (shade, at))]) for at in range(24)]
    return dataset_of(Path(folder), records, shard_records=shard_records, **options)


def picture_of(dataset, row):
    return dataset[row].read(["frame000.bin"])[0]


def refusal(dataset, row):
    with pytest.raises(UserError) as caught:
        picture_of(dataset, row)
    assert not isinstance(caught.value, BadSample)
    return str(caught.value)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(index_table, "MAX_COPIED_BYTES", 0)
    return request.param


@pytest.mark.parametrize("name", INDEX)
@pytest.mark.parametrize("position", [0.02, 0.7, 0.999])
def test_a_flipped_bit_in_an_index_is_refused(size, name, position):
    twin("d", b"red")
    written = Path("d", name).stat()
    flip_byte(Path("d", name), position)
    os.utime(Path("d", name), ns=(written.st_atime_ns, written.st_mtime_ns - 1))
    with pytest.raises(UserError, match=f"{name}: damaged index"):
        Dataset("d")


def test_a_large_index_is_read_through_only_once(monkeypatch):
    monkeypatch.setattr(index_table, "MAX_COPIED_BYTES", 0)
    twin("d", b"red")
    monkeypatch.setattr(index_table.StoredFile, "matches", None)
    assert picture_of(Dataset("d"), -1) == b"red 23"


def test_an_index_that_is_copied_over_gives_no_other_samples(size):
    used = twin("used", b"red")
    twin("other", b"red", shard_records=5)
    os.utime("used/index-members.npy", (0, 0))
    assert picture_of(used, 20) == b"red 20"
    shutil.copyfile("other/index-members.npy", "used/index-members.npy")
    os.truncate("used/index-rows.npy", 0)
    if size == "small":
        assert picture_of(used, 20) == b"red 20"
    else:
        assert "changed while in use" in refusal(used, 20)


def test_a_shard_that_is_copied_over_is_refused():
    used = twin("used", b"red")
    os.utime("used/shard-000000.tar", (0, 0))
    assert picture_of(used, 0) == b"red 00"
    flip_byte(Path("used/shard-000000.tar"), b"red 01")
    assert "changed while in use" in refusal(used, 1)


def test_a_replaced_dataset_is_refused_here_in_a_worker_and_on_a_server(tmp_path):
    used = twin("used", b"red")
    sent = pickle.dumps(used)
    with web_server(tmp_path) as server:
        served = Dataset(f"{server.url}/used")
        assert picture_of(used, 0) == b"red 00"
        twin("used", b"tan", overwrite=True)
        assert picture_of(used, 1) == b"red 01"  # Its shard is still open.
        assert "replaced while in use" in refusal(used, 20)
        assert "replaced while in use" in refusal(served, 20)
    with pytest.raises(UserError, match="replaced while in use"):
        pickle.loads(sent)


@pytest.mark.parametrize(("shard_records", "pattern"), [(8, "shard-000000.tar"), (1, "*.tar")])
def test_shards_of_another_dataset_are_not_taken_for_corrupt_samples(shard_records, pattern):
    twin("used", b"red", shard_records)
    for path in twin("other", b"tan", shard_records).path.glob(pattern):
        shutil.copy(path, "used")
    assert "another dataset's" in refusal(Dataset("used"), 0)


def test_many_corrupt_samples_are_still_only_that():
    twin("d", b"red")
    for at in range(7):
        flip_byte(Path("d/shard-000000.tar"), b"red %02d" % at)
    with pytest.raises(BadSample):
        picture_of(Dataset("d"), 0)


def test_missing_and_cut_shards_are_found_up_front(tmp_path):
    twin("d", b"red").check_shards()
    with web_server(tmp_path) as server:
        for place in ("d", f"{server.url}/d"):
            twin("d", b"red", overwrite=True)
            os.truncate("d/shard-000002.tar", 512)
            with pytest.raises(UserError, match=r"shard-000002.tar: has 512 bytes"):
                Dataset(place).check_shards()
            Path("d/shard-000001.tar").unlink()
            with pytest.raises(UserError, match=r"shard-000001.tar: this shard is missing"):
                Dataset(place).check_shards()
