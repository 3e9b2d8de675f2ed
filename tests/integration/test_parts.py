"""Real processes do the parts of one command at the same time, on a disk and in a bucket."""

import subprocess

import pytest

from data_tools.storage.location import locate, names_in
from tests.support.datasets import files_in, shard, write
from tests.support.helpers import BIN, picture


@pytest.mark.full
def test_parts_that_run_together_give_the_bytes_of_one_command(s3, tmp_path):
    for at in range(24):
        write(tmp_path / f"in/{at % 2}/{at}.jpg", picture(at))
    command = ["pack", "imagefolder", str(tmp_path / "in"), "--shard-records=4", "--workers=1"]
    shard(*command, tmp_path / "whole")
    for out in (str(tmp_path / "split"), f"{s3}/split"):
        parts = [subprocess.Popen([BIN / "ds-shard", *command, out, f"--part={at}/3"]) for at in range(3)]
        assert [part.wait() for part in parts] == [0, 0, 0]
        folder = locate(out)
        assert sum(name.endswith(".receipt") for name in names_in(folder / ".unfinished")) == 6
        shard(*command, out)
        assert {name: (folder / name).read_bytes() for name in names_in(folder)} == files_in(
            tmp_path / "whole"
        )
