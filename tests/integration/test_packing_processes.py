"""Packing in processes of its own: its memory stays bounded, and it continues after a real kill."""

import base64
import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.sources.tsv import rows as tsv_rows
from tests.support.datasets import files_in, shard, write
from tests.support.helpers import BIN, is_alive, picture, wait_until
from tests.support.memory import peak_bytes


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(count, size=(40, 32), pictures=4):
    for number in range(pictures):
        write(f"{number}.jpg", picture(number, size))
    return write(
        "t.csv", "id,image,scene\n" + "".join(f"{at},{at % pictures}.jpg,s{at // 7}\n" for at in range(count))
    )


def test_packing_continues_after_kill_9():
    arguments = ["pack", "table", rows(240, (640, 480)), "--resize=200", "--shard-records=8", "--workers=2"]
    with subprocess.Popen([BIN / "ds-shard", *map(str, arguments), "out"]) as process:
        wait_until(lambda: len(list(Path("out/.unfinished").glob("*.receipt"))) >= 4)
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, workers)), 10)
    assert len(workers) == 2
    with pytest.raises(UserError, match="unfinished"):
        Dataset("out")
    receipts = [path for path in sorted(Path("out/.unfinished").glob("*.receipt")) if path.stat().st_size]
    torn, kept = receipts[0], f"shard-{receipts[1].stem}.tar"
    torn.write_bytes(torn.read_bytes()[:100])
    written = Path("out/.unfinished", kept).stat().st_mtime_ns

    shard(*arguments, "out")
    shard(*arguments, "whole")
    assert files_in("out") == files_in("whole") and Path("out", kept).stat().st_mtime_ns == written


def test_memory_does_not_grow_with_a_tables_rows():
    peaks = []
    for count in (600, 2400):
        rows(count)
        options = ["--shard-records=100", "--val=0.1", "--overwrite"]
        peaks.append(peak_bytes(shard, "pack", "table", "t.csv", "out", *options))
    assert peaks[1] < 1.2 * peaks[0]


def pack_tsv():
    tsv_rows._PROBE_ROWS = 100
    shard("pack", "tsv", "x.tsv", "out", "--captions=txt.json", "--shard-mb=0.1", "--overwrite")


def test_memory_does_not_grow_with_a_tsvs_rows():
    frame = base64.b64encode(picture(0))
    peaks = []
    for count in (1000, 4000):
        lines = [b"%05d\t%s\n" % (row, frame) for row in range(count)]
        write("x.tsv", b"".join(lines))
        write("x.lineidx", "".join(f"{row * len(lines[0])}\n" for row in range(count)))
        captions = {f"{row:05d}": [f"caption {row} " * 20] for row in range(count)}
        write("txt.json", json.dumps({"train": captions}))
        peaks.append(peak_bytes(pack_tsv))
    assert peaks[1] < 1.5 * peaks[0]
