import os
import random
import time
from pathlib import Path

import pytest

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset
from data_tools.shards.manifest import NAME
from data_tools.shards.read_ahead import read_ahead
from data_tools.storage.remote import RemoteOptions
from tests.support.datasets import by_id, shard, tar_of, write
from tests.support.helpers import dataset_of, flip_byte, picture, record
from tests.support.servers import web_server

ORDER = random.Random(0).sample(range(60), 60)


@pytest.fixture
def local(tmp_path):
    return dataset_of(tmp_path / "d é", [record(at, frames=2) for at in range(60)], shard_records=20)


@pytest.fixture
def web(tmp_path):
    with web_server(tmp_path) as server:
        yield server


def remote(web, **options):
    return Dataset(
        f"{web.url}/d%20é/", RemoteOptions(**{"timeout_seconds": 5, "patience_seconds": 20, **options})
    )


def content(dataset, rows=ORDER):
    return [(sample.key, sample.fields, sample.read(sample.frames)) for sample in dataset.samples(rows)]


def size_of(dataset):
    return sum(file.bytes - 1024 for file in dataset.manifest.shards)  # Less the tar's end marker.


def test_shuffled_rows_come_in_one_request_per_shard(local, web):
    assert content(remote(web), ORDER * 2) == content(local, ORDER * 2)
    assert web.take_counts() == (3, size_of(local))
    assert remote(web)[7].read(local[7].frames) == local[7].read(local[7].frames)
    assert web.take_counts()[0] == 1


@pytest.mark.parametrize("megabytes", [1e-9, 0.03])
def test_a_small_budget_costs_requests_but_no_bytes(local, web, megabytes):
    dataset, planned = remote(web, read_ahead_mb=megabytes), []
    span = dataset[0].spans()[0]

    def wants(row):
        planned.append(row)
        return dataset.files, dataset[row].spans()

    for done, _ in enumerate(read_ahead(ORDER, wants, dataset.remote)):
        assert len(planned) - done <= 2 + megabytes * 2**20 / (0.85 * (span.stop - span.start))
    requests, fetched = web.take_counts()
    assert fetched == size_of(local) and 3 < requests <= 60


@pytest.mark.parametrize(
    "faults",
    ["503 429 ok", "drop ok", "cut ok", "no-range", "tars:portal ok", "tars:noise ok ok", "hang ok ok ok ok"],
)
def test_an_unreliable_server_changes_no_byte(local, web, faults):
    write("faults", faults)
    dataset = remote(web, timeout_seconds=0.3 if "hang" in faults else 5, requests=1)
    assert content(dataset) == content(local)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ("503", "the storage still fails after .* HTTP 503"),
        ("cut", "the storage still fails"),
        ("portal", "the storage still fails"),
        ("hang", "the storage still fails"),
        ("noise", "keeps sending different bytes"),
        ("403", "HTTP 403"),
        ("404", "this shard is missing"),
    ],
)
def test_an_outage_is_never_a_corrupt_sample(local, web, faults, message):
    dataset = remote(web, patience_seconds=0.2, timeout_seconds=0.2 if faults == "hang" else 5)
    write("faults", faults)
    for read in (lambda: content(dataset), lambda: dataset[0].fields):
        with pytest.raises(UserError, match=rf"shard-00000\d.tar: .*{message}") as caught:
            read()
        assert not isinstance(caught.value, BadSample)


def test_a_cut_shard_is_a_quick_error_and_a_flipped_byte_a_corrupt_sample(local, web):
    flip_byte(local.path / "shard-000000.tar", picture((3, 0))[-40:])
    os.truncate(local.path / "shard-000001.tar", 9000)
    with pytest.raises(BadSample, match=r"frame000.jpg member does not match"):
        content(remote(web), [2, 3, 4])
    with pytest.raises(UserError, match=r"shard-000001.tar: ends at byte 9,000"):
        content(remote(web))


def test_wrong_addresses_are_named(local, web):
    with pytest.raises(UserError, match="gone: no finished dataset is there"):
        Dataset(f"{web.url}/gone")
    with pytest.raises(UserError, match="cannot open nonsense:// URLs"):
        Dataset("nonsense://a/b")
    with pytest.raises(UserError, match="cannot be listed or written to"):
        shard("subset", local.path, f"{web.url}/new", "--where=id")
    manifest = local.path / NAME
    manifest.write_text(manifest.read_text().replace('"shard-', f'"file://{local.path}/shard-'))
    with pytest.raises(UserError, match="not in a kind of store that it may use"):
        content(remote(web))


def test_the_cache_serves_other_processes_and_mends_itself(local, web, tmp_path):
    content(remote(web, cache=tmp_path / "cache"), range(30))
    content(remote(web, cache=tmp_path / "cache"))
    assert web.take_counts()[1] == size_of(local)
    for path in Path("cache").glob("*.shard"):
        flip_byte(path, b"picture")
    assert content(remote(web, cache=tmp_path / "cache")) == content(local) and web.take_counts()[0] == 3
    write("faults", "tars:503")
    assert content(remote(web, cache=tmp_path / "cache", patience_seconds=0)) == content(local)


def test_the_cache_keeps_its_limit_and_evicts_only_idle_strangers(local, web, tmp_path):
    limit = max(file.bytes for file in local.manifest.shards) * 2.2
    stranger = write(f"cache/{'0' * 32}.shard", bytes(int(limit / 2)))
    write("cache/notes.txt", "mine")
    fetched = []
    for is_idle in (False, False, True, True):
        os.utime(stranger, (time.time() - 9999 * is_idle,) * 2) if stranger.exists() else None
        assert content(remote(web, cache=tmp_path / "cache", cache_gb=limit / 1e9)) == content(local)
        assert sum(path.stat().st_size for path in Path("cache").glob("*.shard")) <= limit
        assert stranger.exists() != is_idle
        fetched.append(web.take_counts()[0])
    assert fetched == [3, 2, 2, 1] and Path("cache/notes.txt").exists()


def test_a_cache_that_cannot_be_written_only_warns(local, web, caplog):
    assert content(remote(web, cache=write("file", ""))) == content(local)
    assert "cannot write to the cache" in caplog.text


def test_tars_on_a_web_server_are_adopted_and_looked_into(web):
    for number in range(2):
        tar_of(
            f"in/{number}.tar",
            {f"{'k' * 99}{number}.jpg": picture(number), f"{'k' * 99}{number}.cls": str(number)},
        )
    write("faults", "ok 503 ok cut")
    shard("index", f"{web.url}/in/{{0..1}}.tar", "out")
    shard("subset", "out", "one", "--where=label=1")
    assert by_id(Dataset("one")) == {f"{'k' * 99}1": [picture(1)]} and "decode" in shard(
        "verify", "out", "--decode"
    )
