"""`--part` splits a command over machines, with the result of one."""

import base64
import json
from pathlib import Path

import pytest

from data_tools.adopt.samples import TarFormat
from data_tools.errors import UserError
from data_tools.inspect.verify import problems
from data_tools.packing import writer
from data_tools.reader import Dataset
from data_tools.util.parts import Part, sharing
from tests.support.datasets import files_in, shard, tar_of, write
from tests.support.helpers import dataset_of, flip_byte, picture, record


def in_parts(command, options, monkeypatch, heavy_work):
    shard(*command, "whole", *options)
    # Another part is at work all the while.
    with sharing(Path("split/train/.unfinished" if "--val=4" in options else "split/.unfinished"), Path()):
        for number in (2, 0, 1):
            assert f"Part {number}/3 is done" in shard(*command, "split", *options, f"--part={number}/3")
    assert not list(Path("split").rglob("manifest.json"))
    monkeypatch.setattr(*heavy_work, None)
    shard(*command, "split", *options)
    assert files_in("split") == files_in("whole")


def test_index(monkeypatch):
    for number in (0, 1, 2, 4, 5):
        tar_of(f"in/{number}.tar", {"a.jpg": picture(number), "b.jpg": picture(9) if number else b"cut"})
    in_parts(["index", "in/{0..5}.tar"], ["--skip-bad=2"], monkeypatch, (TarFormat, "samples"))
    assert len(Dataset("split")) == 9


def test_pack(monkeypatch):
    for at in range(20):
        write(f"in/{at % 2}/{at}.jpg", picture(at))
    in_parts(
        ["pack", "imagefolder", "in"], ["--shard-records=3", "--val=4"], monkeypatch, (writer, "ShardWriter")
    )


def test_pack_of_a_source_that_needs_scratch_files(monkeypatch):
    urls = [f"data:image/jpeg;base64,{base64.b64encode(picture(at)).decode()}" for at in range(8)]
    write("in.jsonl", "\n".join(json.dumps({"prompt": "?", "answer": "!", "image": url}) for url in urls))
    in_parts(["pack", "chat", "in.jsonl"], ["--shard-records=2"], monkeypatch, (writer, "ShardWriter"))


def test_the_last_command_does_what_a_part_left_undone_but_never_meanwhile(monkeypatch):
    monkeypatch.setattr("data_tools.util.work_folder._LOCK_SECONDS", 0)
    for number in range(3):
        tar_of(f"in/{number}.tar", {"a.jpg": picture(number)})
    shard("index", "in", "out", "--part=1/3")
    with sharing(Path("out/.unfinished"), Path()), pytest.raises(UserError, match="another command"):
        shard("index", "in", "out")
    assert "samples  3" in shard("index", "in", "out")


def test_verify():
    dataset = dataset_of(Path("d"), [record(at) for at in range(10)], shard_records=2)
    for number in (0, 4):
        flip_byte(Path(f"d/shard-00000{number}.tar"), dataset[2 * number].read(["frame000.jpg"])[0][-40:])
    parts = [list(problems(Dataset("d"), True, 1, Part(number, 3))) for number in range(3)]
    assert list(map(len, parts)) == [2, 2, 0]
    assert parts[0] + parts[1] == list(problems(Dataset("d"), True, 1))
    assert "part 2/3 match" in shard("verify", "d", "--part=2/3")


@pytest.mark.parametrize("text", ["3/3", "1", "-1/3", "/3", "0/0"])
def test_a_part_that_does_not_exist_is_refused(text):
    with pytest.raises(UserError, match="expected K/N with K from 0"):
        Part.parse(text)
