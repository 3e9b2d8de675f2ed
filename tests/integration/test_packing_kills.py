"""Killed at any moment, a command leaves the old output or the new one, and finishes when it is run again."""

import shutil
import sys
import tempfile
from pathlib import Path

import fsspec
import pytest

from data_tools.errors import UserError
from data_tools.inspect.verify import problems
from data_tools.reader import Dataset
from data_tools.storage.location import locate
from data_tools.storage.remote import Url
from data_tools.util import folder_swap
from tests.object_store import ObjectStore
from tests.support import kills
from tests.support.datasets import files_in, shard, tar_of, write
from tests.support.helpers import picture

PACK = "pack table in/t.csv {out} --shard-records=3"
SPLIT = f"{PACK} --val=4"
# The earlier command if any, the one that is killed, and how often under --full.
COMMANDS = {
    "pack": (None, f"{PACK} --workers=2", 40),
    "pack-over": (f"{PACK} --shard-records=2", f"{PACK} --seed=1 --overwrite", 60),
    "split": (None, SPLIT, 70),
    "split-over": (f"{SPLIT} --shard-records=2", f"{SPLIT} --seed=1 --overwrite", 100),
    "index": (None, "index {out} {out}", 30),
    "index-over": ("index {out}/0.tar {out}", "index {out} {out} --overwrite", 40),
    "subset": (None, "subset in/data {out} --where=label=1", 30),
    "subset-over": (
        "subset in/data {out} --where=label=0",
        "subset in/data {out} --where=label=1 --overwrite",
        30,
    ),
}
IN_A_STORE = {"split": 35, "split-over": 45, "index-over": 10}
ON_S3 = {"split-over": 6}


def cases(full_counts, quick):
    for name, full in full_counts.items():
        if name in quick:
            yield pytest.param(name, quick[name], id=f"{name}-{quick[name]}")
        yield pytest.param(name, full, marks=pytest.mark.full, id=f"{name}-{full}")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    for number in range(12):
        write(f"in/{number}.jpg", picture(number))
    write("in/t.csv", "image,label\n" + "".join(f"{at}.jpg,{at % 2}\n" for at in range(12)))
    shard(*PACK.format(out="in/data").split())
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return files_in("in")


def samples_in(folder):
    """Every sample of a sound dataset, or None if nothing opens."""
    try:
        dataset = Dataset(folder)
    except UserError as error:
        assert "damaged" not in str(error)
        return None
    assert not list(problems(dataset, False, 1))
    return [(sample.fields, sample.read(sample.frames)) for sample in dataset.samples(range(len(dataset)))]


def stored(out):
    if isinstance(out, Path):
        return files_in(out)
    files = (out / "**").glob()
    return {file.text.removeprefix(f"{out.text}/"): file.read_bytes() for file in files if file.is_file()}


def restore(out, files):
    if isinstance(out, Path):
        shutil.rmtree(out, ignore_errors=True)
        for name, content in files.items():
            write(out / name, content)
        return
    present = stored(out)
    for name in present.keys() - files.keys():
        (out / name).unlink()
    for name, content in files.items():
        if present.get(name) != content:
            (out / name).write_bytes(content)


def run_again(command, was_complete):
    """A command that had nothing left to do may say that its output exists."""
    try:
        command()
    except UserError as error:
        assert was_complete and "pass --overwrite" in str(error)


def kill_a_writer(name, count, out):
    earlier, words, _ = COMMANDS[name]
    folders = [out / "train", out / "val"] if name.startswith("split") else [out]
    mine = {".git/HEAD": b"mine"}
    if name.startswith("split"):
        mine["notes.txt"] = b"mine"
    if name.startswith("index"):
        for at in range(3):
            mine[f"{at}.tar"] = tar_of("made.tar", {f"{at}.jpg": picture(at)}).read_bytes()

    def command():
        shard(*words.format(out=out).split())

    restore(out, mine)
    if earlier:
        shard(*earlier.format(out=out).split())
    before = stored(out)
    old = [samples_in(folder) for folder in folders]
    command()
    after = stored(out)
    new = [samples_in(folder) for folder in folders]
    assert all(new) and old != new and mine.items() <= after.items()

    killed = 0
    for kill in kills.plan_kills(command, lambda: restore(out, before), count, seed=len(name)):
        restore(out, before)
        killed += kills.run_killed(command, kill).was_killed
        left = stored(out)
        assert mine.items() <= left.items(), kill
        assert [samples_in(folder) for folder in folders] in (old, new), kill
        run_again(command, was_complete=after.items() <= left.items())
        assert stored(out) == after, kill
        assert not list(Path("tmp").glob("ds-shard-*")) and not list(Path().glob("out/**/.unfinished")), kill
    print(f"{killed} of {count} kills landed")
    assert killed >= 0.75 * count


@pytest.mark.parametrize(
    ("name", "count"),
    list(
        cases(
            {name: count for name, (_, _, count) in COMMANDS.items()},
            quick={"pack": 2, "split": 4, "split-over": 8, "index-over": 3, "subset-over": 3},
        )
    ),
)
def test_a_killed_writer_loses_nothing(inputs, name, count):
    kill_a_writer(name, count, Path("out"))
    assert files_in("in") == inputs


@pytest.mark.parametrize(("name", "count"), list(cases(IN_A_STORE, quick={"split-over": 3})))
def test_a_killed_writer_loses_nothing_in_a_store(inputs, name, count):
    fsspec.register_implementation(ObjectStore.protocol, ObjectStore, clobber=True)
    Path("objects").mkdir()
    kill_a_writer(name, count, locate("objects://bucket/out"))
    assert files_in("in") == inputs


@pytest.mark.parametrize(("name", "count"), list(cases(ON_S3, quick={})))
def test_a_killed_writer_loses_nothing_on_s3(inputs, s3, monkeypatch, name, count):
    def announced(change):
        return lambda *given: sys.audit(kills.EVENT) or change(*given)

    for change in ("write_bytes", "upload", "replace", "unlink"):
        monkeypatch.setattr(Url, change, announced(getattr(Url, change)))
    kill_a_writer(name, count, locate(f"{s3}/killed-{name}"))
    assert files_in("in") == inputs


@pytest.mark.parametrize(
    ("kind", "count"), list(cases({"new": 30, "over": 50, "over-on-nfs": 30}, quick={"over": 4}))
)
def test_a_killed_unpacking_loses_nothing(inputs, monkeypatch, kind, count):
    out = Path("above/out")
    if kind == "over-on-nfs":
        monkeypatch.setattr(folder_swap, "_exchange", lambda *_: False)
    if kind != "new":
        shard("subset", "in/data", "some", "--where=label=1")
        shard("unpack", "some", out)
        write(out / ".git/HEAD", "mine")
        write(out / "notes.txt", "mine")

    def command():
        shard("unpack", "in/data", out, *["--overwrite"] * (kind != "new"))

    before = files_in(out)
    command()
    after = files_in(out)
    assert len(after) == 14 + 2 * (kind != "new")

    def reset():
        restore(out.parent, {f"out/{name}": content for name, content in before.items()})

    killed = 0
    for kill in kills.plan_kills(command, reset, count, seed=0):
        reset()
        killed += kills.run_killed(command, kill).was_killed
        is_between_renames = kind == "over-on-nfs" and not out.exists()
        left = files_in("above/.out.unfinished/old" if is_between_renames else out)
        assert left in (before, after), kill
        run_again(command, was_complete=left == after)
        assert files_in(out) == after and list(out.parent.iterdir()) == [out], kill
    print(f"{killed} of {count} kills landed")
    assert killed >= 0.75 * count and files_in("in") == inputs
