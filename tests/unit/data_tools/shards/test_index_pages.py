"""A large index is read a page at a time. Here pages are tiny, so that a small dataset has many."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks import loaders
from data_tools.errors import BadSample, UserError
from data_tools.inspect import verify
from data_tools.reader import Dataset
from data_tools.shards import index, index_pages
from data_tools.storage.cache import user_cache
from data_tools.storage.remote import Url
from ds_train.data.loader import training_batches
from ds_train.distributed.ranks import Ranks
from ds_train.task import Batcher
from tests.support.datasets import files_in, shard, write
from tests.support.helpers import dataset_of, flip_byte, record
from tests.support.servers import web_server

RECORDS = [record(at, frames=1 + at % 3, label=at) for at in range(90)]


class Labels(Batcher):
    def prepare(self, sample, rng, context):
        return sample.fields["label"]

    def collate(self, examples, rng, context):
        return {"labels": examples}

    def counts(self, batch):
        return {}


@pytest.fixture
def plain():
    return dataset_of(Path("plain"), RECORDS, shard_records=20)


@pytest.fixture
def paged(plain, monkeypatch):
    monkeypatch.setattr(index, "MAX_UNPAGED_BYTES", 0)
    monkeypatch.setattr(index, "PAGE_ENTRIES", 7)
    monkeypatch.setattr(index_pages, "PAGE_ENTRIES", 7)
    monkeypatch.setattr(verify, "_ENTRIES_AT_ONCE", 28)
    return dataset_of(Path("paged"), RECORDS, shard_records=20)


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with web_server(tmp_path) as server:
        yield f"{server.url}/paged"


@pytest.fixture
def index_requests(monkeypatch):
    """The size of each range that is asked of an index. A loader worker may ask for none."""
    sizes, read_range, pid = [], Url.read_range, os.getpid()

    def counted(self, start, stop):
        if self.name in (index.ROWS, index.MEMBERS):
            assert os.getpid() == pid
            sizes.append(stop - start)
        return read_range(self, start, stop)

    monkeypatch.setattr(Url, "read_range", counted)
    return sizes


def content(dataset, rows):
    return [(sample.fields, sample.read(sample.frames)) for sample in dataset.samples(rows)]


def test_pages_change_neither_the_samples_nor_the_fingerprint(plain, paged, url):
    assert files_in("paged").keys() - files_in("plain").keys() == {index.PAGES}
    assert paged.manifest.fingerprint == plain.manifest.fingerprint
    rows = [*random.Random(0).sample(range(90), 90), -1]
    for dataset in (paged, Dataset(url)):
        assert content(dataset, rows) == content(plain, rows)
        assert np.array_equal(dataset.members, plain.members)
        assert list(verify.problems(dataset, decode=True, workers=1)) == []
    with pytest.raises(IndexError):
        content(Dataset(url), [90])


def test_only_the_pages_in_use_are_fetched_and_each_once(plain, paged, url, index_requests):
    dataset = Dataset(url)
    index_requests.clear()
    assert content(dataset, [0, 0]) == content(plain, [0, 0])
    assert index_requests == [7 * index.ROW.itemsize, 7 * index.MEMBER.itemsize]
    assert [path.stat().st_size for path in user_cache().glob("*.npy")] == [paged.manifest.index[2].bytes]


def test_loader_workers_get_their_index_entries_from_the_rank(paged, url, index_requests):
    def labels(dataset, workers):
        mixture = loaders.mixture_of(dataset, workers=workers)
        steps = training_batches(Labels(), mixture, range(1, mixture.total_steps + 1), Ranks())
        return [part.batch for (part,) in steps]

    assert labels(Dataset(url), workers=1) == labels(paged, workers=0)
    assert len(index_requests) <= 2 + paged.index.rows.page_count + paged.index.members.page_count


@pytest.mark.parametrize("name", [index.ROWS, index.MEMBERS, index.PAGES])
def test_a_flipped_bit_gives_no_other_sample(paged, url, name):
    flip_byte(Path("paged", name), 0.7)
    for place in ("paged", url):
        with pytest.raises(UserError, match=rf"{name}: .*does not match its checksum") as caught:
            content(Dataset(place), range(90))
        assert not isinstance(caught.value, BadSample)
    if name != index.PAGES:
        (problem,) = verify.problems(Dataset("paged"), decode=False, workers=1)
        assert f"{name}: damaged index" in problem


def test_an_index_that_is_replaced_while_in_use_is_refused(paged, url):
    served = Dataset(url)
    other = dataset_of(Path("other"), RECORDS, shard_records=15)
    shutil.copyfile(other.path / index.MEMBERS, paged.path / index.MEMBERS)
    for dataset in (paged, served):
        with pytest.raises(UserError, match="changed while in use"):
            content(dataset, [80])


def test_noise_on_the_wire_is_fetched_again(plain, paged, url):
    dataset = Dataset(url)
    write("faults", "noise ok")
    assert dataset[50].places == plain[50].places


def test_a_subset_is_the_same_with_pages_and_workers_and_replaces_them_cleanly(paged, monkeypatch):
    shard("subset", "paged", "a", "--where=label>=33", "--workers=2")
    assert sorted(sample.fields["label"] for sample in Dataset("a")) == list(range(33, 90))
    fingerprint = Dataset("a").manifest.fingerprint
    monkeypatch.setattr(index, "MAX_UNPAGED_BYTES", 1 << 20)
    shard("subset", "plain", "a", "--where=label>=33", "--workers=1", "--overwrite")
    assert Dataset("a").manifest.fingerprint == fingerprint
    assert not Path("a", index.PAGES).exists()
    assert len(json.loads(Path("a/manifest.json").read_text())["index"]) == 2


def test_copies_of_indexes_that_nobody_uses_are_deleted(paged, url):
    old, recent, foreign = (
        write(user_cache() / name, "x") for name in ("0" * 32 + ".npy", "1" * 32 + ".npy", "mine")
    )
    for path in (old, foreign):
        os.utime(path, (time.time() - 8 * 86400,) * 2)
    Dataset(url)
    assert [path.exists() for path in (old, recent, foreign)] == [False, True, True]


@pytest.mark.parametrize("name", ["packed/train", "adopted"])
def test_a_subset_of_everything_gives_a_released_index_its_pages(name, monkeypatch):
    released = Dataset(Path(__file__).parents[3] / "released/files" / name)
    monkeypatch.setattr(index, "MAX_UNPAGED_BYTES", 0)
    shard("subset", released.path, "new", "--where=id")
    assert Path("new", index.PAGES).exists()
    assert Dataset("new").manifest.fingerprint == released.manifest.fingerprint
