import io
import os
import signal
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_tools.errors import UserError
from data_tools.packing import writer
from data_tools.packing.output import open_output
from data_tools.packing.shard_writer import tar_header
from data_tools.reader import Dataset
from data_tools.util import progress
from tests.support.datasets import by_id, encoded, files_in, pack, shard, write
from tests.support.helpers import picture


def rows(count, size=(40, 32), pictures=4):
    for number in range(pictures):
        write(f"{number}.jpg", picture(number, size))
    return write(
        "t.csv", "id,image,scene\n" + "".join(f"{at},{at % pictures}.jpg,s{at // 7}\n" for at in range(count))
    )


@given(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=120)
    | st.just("n" * 100),
    st.integers(0, 2**30),
)
def test_headers_are_those_of_tarfile(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    assert tar_header(name, size) == member.tobuf(tarfile.PAX_FORMAT, "utf-8")


@pytest.mark.parametrize("options", [["--shard-records=9"], ["--resize=20", "--val=0.2", "--group-by=scene"]])
def test_any_number_of_workers_gives_the_same_bytes(options):
    rows(60, pictures=60)
    for workers in (1, 3):
        shard("pack", "table", "t.csv", f"out{workers}", f"--workers={workers}", *options)
    assert files_in("out1") == files_in("out3")


def test_the_bytes_do_not_depend_on_where_the_source_is():
    for folder in ("a", "b" * 200):
        for number in range(20):
            write(f"{folder}/{number}.jpg", picture(number))
        pack("imagefolder", folder, "--shard-mb=0.01", out=f"out-{folder[0]}")
    assert files_in("out-a") == files_in("out-b") and len(files_in("out-a")) > 6


def test_the_seed_decides_the_order():
    orders = [
        list(by_id(pack("table", rows(30), option, out=f"out{at}")))
        for at, option in enumerate(["--seed=0", "--seed=1", "--no-shuffle"])
    ]
    assert orders[0] != orders[1] != orders[2] == list(map(str, range(30)))


@pytest.mark.parametrize("options", [[], ["--resize=40"]])
def test_shards_come_near_their_size_even_when_records_shrink(options):
    sizes = [
        file.bytes
        for file in pack("table", rows(120, (320, 240)), "--shard-mb=0.1", *options).manifest.shards
    ]
    assert len(sizes) > 2 and all(0.75 < size / 2**20 / 0.1 < 1.15 for size in sizes[:-1])


def test_resizing_never_enlarges_and_keeps_png_lossless():
    write("in/small.jpg", picture(0))
    write("in/large.png", encoded(Image.new("RGB", (200, 100), (1, 2, 3))))
    found = by_id(pack("imagefolder", "in", "--resize=50"))
    assert found["small.jpg"] == [picture(0)]
    assert np.array_equal(Image.open(io.BytesIO(*found["large.png"])), np.full((50, 100, 3), (1, 2, 3)))


@pytest.mark.parametrize(
    ("options", "held"), [(["--val=0.1"], 7), (["--val=12"], 12), (["--val=0.25", "--group-by=scene"], 21)]
)
def test_a_split_loses_nothing_and_keeps_groups_together(options, held):
    shard("pack", "table", rows(70, pictures=70), "out", *options)
    train, val = (by_id(Dataset(f"out/{split}"), "scene") for split in ("train", "val"))
    assert len(val) == held and sorted(map(int, [*train, *val])) == list(range(70))
    assert "--group-by=scene" not in options or not set(train.values()) & set(val.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--val=0.5", "--group-by=scene"], "all of one group"),
        (["--val=9"], "none to train on"),
        (["--group-by=scene"], "add --val"),
        (["--val=1", "--group-by=x"], "row 2.* has no 'x' to group by"),
    ],
)
def test_an_impossible_split_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        shard("pack", "table", rows(5, pictures=5), "out", *options)
    assert not Path("out").exists()


def test_a_second_try_redoes_only_the_shards_that_changed(monkeypatch):
    for number in range(6):
        write(f"in/{number}.jpg", picture(number) if number < 5 else b"bad")
    options = ["--no-shuffle", "--shard-records=2"]
    with pytest.raises(UserError, match=r"5.jpg"):
        pack("imagefolder", "in", *options)
    write("in/0.jpg", picture(9))
    loaded, load = [], writer._load
    monkeypatch.setattr(
        writer, "_load", lambda *given: loaded.append(given[-1].place.decode()) or load(*given)
    )
    assert by_id(pack("imagefolder", "in", *options, "--skip-bad=1"))["0.jpg"] == [picture(9)]
    assert loaded == ["in/0.jpg", "in/1.jpg", "in/4.jpg", "in/5.jpg"]


def test_the_budget_counts_over_all_shards():
    rows(8)
    write("1.jpg", "bad")
    with pytest.raises(UserError, match="more bad rows than --skip-bad 1"):
        pack("table", "t.csv", "--shard-records=1", "--skip-bad=1", "--workers=2")
    dataset = pack("table", "t.csv", "--shard-records=1", "--skip-bad=2")
    assert len(dataset) == len(list(Path("out").glob("*.tar"))) == 6


def test_overwriting_needs_its_flag_and_leaves_no_old_shard():
    pack("table", rows(8), "--shard-records=2")
    before = files_in("out")
    with pytest.raises(UserError, match="pass --overwrite"):
        pack("table", "t.csv")
    write("out/notes.txt", "mine")
    with pytest.raises(UserError, match=r"holds other files, such as notes.txt"):
        pack("table", "t.csv", "--overwrite")
    Path("out/notes.txt").unlink()
    assert files_in("out") == before
    pack("table", "t.csv", "--overwrite")
    assert [path.name for path in Path("out").glob("*.tar")] == ["shard-000000.tar"]


def test_two_commands_cannot_write_one_dataset(monkeypatch):
    monkeypatch.setattr("data_tools.util.work_folder._LOCK_SECONDS", 0)
    with open_output(Path("out"), False), pytest.raises(UserError, match="another command is writing"):
        pack("table", rows(2))


def test_a_killed_worker_is_an_error(monkeypatch):
    monkeypatch.setattr(writer, "tick", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(UserError, match="a worker was killed"):
        pack("table", rows(4), "--shard-records=1", "--workers=2")


def test_a_log_shows_the_progress_of_all_workers(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    with progress.progress("Packing", 12):
        assert list(writer.ordered_map(writer.tick, [3, 4, 5], 2)) == [None] * 3
        progress.show()
    assert capsys.readouterr().err.splitlines()[-1] == "Packing: 12 of 12"


def test_stock_webdataset_reads_every_member():
    import webdataset

    dataset = pack("table", rows(10), "--shard-records=3")
    stock = list(webdataset.WebDataset(sorted(map(str, Path("out").glob("*.tar"))), shardshuffle=False))
    assert [(one["__key__"], one["frame000.jpg"]) for one in stock] == [
        (one.key, *one.read(one.frames)) for one in dataset
    ]
    assert Counter(one["frame000.jpg"] for one in stock)[picture(0)] == 3
