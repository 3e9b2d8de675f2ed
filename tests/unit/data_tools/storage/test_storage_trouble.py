"""Reading goes on when a disk is full, and stops on request when a store is down."""

import errno
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

from data_tools.reader import Dataset
from data_tools.storage import cache
from data_tools.storage.remote import RemoteOptions
from data_tools.storage.waiting import GaveUp, giving_up_when
from tests.support.datasets import by_id, write
from tests.support.helpers import dataset_of, flip_byte, record, wait_until
from tests.support.servers import web_server


@pytest.fixture
def local(tmp_path):
    return dataset_of(tmp_path / "d", [record(at) for at in range(40)], shard_records=10)


@pytest.fixture
def url(local, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(cache, "_indexes_in_memory", {})
    with web_server(tmp_path) as server:
        yield f"{server.url}/d"


@pytest.mark.parametrize("fault", ["hang", "503"])
@pytest.mark.parametrize(
    "read", [lambda dataset: next(dataset.samples(range(40))), lambda one: one[0].fields]
)
def test_a_wait_in_an_outage_is_broken_off(url, fault, read):
    dataset = Dataset(url, RemoteOptions(timeout_seconds=3, patience_seconds=20))
    write("faults", f"tars:{fault}")
    answers = iter([False, False, True])
    with pytest.raises(GaveUp), giving_up_when(lambda: next(answers)):
        read(dataset)


def test_retries_end_with_their_reader(url):
    dataset = Dataset(url)
    write("faults", "tars:503")
    before, soon = set(threading.enumerate()), time.monotonic() + 0.3
    with pytest.raises(GaveUp), giving_up_when(lambda: time.monotonic() > soon):
        next(dataset.samples(range(40)))
    # Left alone, they would try for 300 s.
    wait_until(lambda: not any("worker" in one.name for one in set(threading.enumerate()) - before), 30)


def test_the_cache_leaves_half_of_a_small_disk_free(local, url, monkeypatch):
    room = 4.5 * max(file.bytes for file in local.manifest.shards)
    usage = shutil.disk_usage(".")

    def small_disk(folder):
        return usage._replace(free=room - sum(path.stat().st_blocks * 512 for path in folder.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    assert by_id(Dataset(url, RemoteOptions(cache=Path("cache")))) == by_id(local)
    assert len(list(Path("cache").glob("*.shard"))) == 2


def test_the_cache_stops_growing_when_its_disk_fills(local, url, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    assert by_id(Dataset(url, RemoteOptions(cache=Path("cache"), requests=1))) == by_id(local)
    assert len(list(Path("cache").glob("*.shard"))) == 1 and caplog.text.count("No space left") == 1


def test_an_index_stays_in_memory_when_its_disk_is_full(local, url, caplog):
    copies = Path("home/ds-shard")
    copies.mkdir(parents=True)
    (copies / f".{os.uname().nodename}.partial").symlink_to("/dev/full")
    assert by_id(Dataset(url)) == by_id(local)
    assert "No space left on device); keeping the index in memory" in caplog.text
    assert not list(copies.glob(".*.partial"))


def test_a_damaged_copy_of_an_index_is_fetched_again(local, url):
    Dataset(url)
    for copy in Path("home/ds-shard").glob("*.npy"):
        flip_byte(copy, copy.read_bytes()[-16:])
    assert by_id(Dataset(url)) == by_id(local)
