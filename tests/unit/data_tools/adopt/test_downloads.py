"""Folders as img2dataset leaves them: numbered tars, some missing, each with a Parquet table."""

import datetime
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_tools.errors import UserError
from data_tools.reader import Dataset
from tests.support.datasets import shard, tar_of, write
from tests.support.helpers import picture
from tests.support.servers import web_server


def download(numbers=(0, 1, 2), key="{:05d}{:04d}"):
    """Six downloads were tried for each tar. The third failed, and the rest arrived out of order."""
    for number in numbers:
        keys = [key.format(number, at) for at in range(6)]
        members = {}
        for at in (4, 0, 5, 1, 3):
            members[f"{keys[at]}.jpg"] = picture(at)
            members[f"{keys[at]}.json"] = json.dumps({"key": keys[at], "at": at, "error_message": None})
            members[f"{keys[at]}.txt"] = f"caption {at}"
        tar_of(f"cc/{number:05d}.tar", members, tarfile.PAX_FORMAT)
        columns = {
            "key": keys,
            "similarity": pa.array([0.1, 0.3, 0.9, 0.4, None, float("nan")], pa.float32()),
            "width": [100, 200, None, 300, 400, 500],
            "language": ["en", "de", "en", "en", None, "fr"],
            "tags": [["a"], ["a", "b"], [], ["b"], None, []],
            "seen": [datetime.date(2020, 1, 1 + at) for at in range(6)],
        }
        pq.write_table(pa.table(columns), f"cc/{number:05d}.parquet")
        write(f"cc/{number:05d}_stats.json", "{}")


def chosen(*options, source="cc"):
    shard("subset", source, "chosen", "--overwrite", "--workers=1", *options)
    subset = Dataset("chosen")
    found = sorted(sample.fields["at"] for sample in subset)
    assert subset.manifest.fields == dict.fromkeys(subset[0].fields, len(found))
    assert found == sorted(found[::3] * 3)
    return found[::3]


def skipped(folder):
    return [json.loads(line)["detail"] for line in Path(folder, "skipped.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("key", ["{:05d}{:04d}", "9{:06d}{:04d}", "part{}-{}"])
def test_a_folder_is_adopted_by_its_name_and_chosen_from_by_its_columns(key):
    download(key=key)
    assert "samples  15" in shard("index", "cc")
    assert chosen("--where=similarity > 0.3") == [3]
    assert chosen("--where=similarity <= 0.3") == [0, 1]
    assert chosen("--where=similarity = 0.3") == [1]
    assert chosen("--where=similarity >= 0.3", "--invert") == [0, 4, 5]
    assert chosen("--where=width >= 200", "--where=language in en,fr", "--where=at != 5") == [3]
    assert chosen("--where=tags = b") == [1, 3]
    assert chosen("--where=seen ~ 01-05") == [4]


def test_columns_need_no_tar_and_serve_a_subset_and_a_rewritten_table():
    download()
    shard("index", "cc")
    shard("subset", "cc", "wide", "--where=width > 100")
    for path in Path("cc").glob("*.parquet"):
        table = pq.read_table(path).append_column("score", pa.array([9, 9, 9, 1, 9, 9]))
        pq.write_table(table.take([5, 3, 1, 0]), path)
    assert chosen("--where=score > 5", source="wide") == [1, 5]
    for path in Path("cc").glob("*.tar"):
        path.unlink()
    assert "samples  6" in shard("subset", "wide", "blind", "--where=score > 5")


def test_a_missing_or_damaged_table_and_a_misspelt_column_are_named():
    download()
    shard("index", "cc")
    with pytest.raises(UserError, match="did you mean 'similarity'"):
        chosen("--where=similarty > 0")
    write("cc/00001.parquet", "cut")
    with pytest.raises(UserError, match=r"00001.parquet: cannot be read as Parquet"):
        chosen("--where=similarity > 0")
    Path("cc/00001.parquet").unlink()
    with pytest.raises(UserError, match=r"00001.parquet: is missing, or has no column 'similarity'"):
        chosen("--where=similarity > 0")


def test_missing_numbers_are_bad_rows_here_and_on_a_server(tmp_path):
    download(numbers=(1, 2, 4))
    with web_server(tmp_path) as server:
        for folder in ("cc", f"{server.url}/cc"):
            pattern = folder + "/{00000..00005}.tar"
            with pytest.raises(UserError, match=r"00000.tar: no tar found; pass --skip-bad"):
                shard("index", pattern, "out", "--overwrite")
            with pytest.raises(UserError, match=r"00005.tar: no tar found\n.*--skip-bad 2"):
                shard("index", pattern, "out", "--overwrite", "--skip-bad=2")
            shard("index", pattern, "out", "--overwrite", "--skip-bad=3")
            assert skipped("out") == [f"{folder}/0000{number}.tar: no tar found" for number in (0, 3, 5)]
            assert chosen("--where=width < 200", source="out") == [0]


def test_a_gap_in_a_folder_is_listed():
    download(numbers=(0, 1, 3))
    shard("index", "cc")
    assert skipped("cc") == ["cc/00002.tar: no tar found"]
    with pytest.raises(UserError, match="also name the folder for the index"):
        shard("index", "cc/00000.tar")


def test_tars_that_are_adopted_again_keep_the_fingerprint_that_the_release_gave_them():
    released = Path(__file__).parents[3] / "released/files/adopted"
    shard("index", released / "000.tar", "again", "--field=caption=txt")
    assert Dataset("again")[1].annotation < -1
    assert Dataset("again").manifest.fingerprint == Dataset(released).manifest.fingerprint


def test_members_in_rarer_formats_are_frames():
    tar_of(
        "in/0.tar",
        {"a.jpg": picture(0), "b.ppm": picture(1, kind="PPM"), "c.left.avif": picture(2, kind="AVIF")},
    )
    shard("index", "in")
    assert [sample.pictures([0])[0].shape for sample in Dataset("in")] == [(32, 40, 3)] * 3


def test_a_cell_that_cannot_be_compared_is_a_bad_row():
    download()
    shard("index", "cc")
    for path in Path("cc").glob("*.parquet"):
        scores = pa.array(["0.1", "0.9", "0.9", "high", "0.9", None])
        pq.write_table(pq.read_table(path).append_column("score", scores), path)
    with pytest.raises(UserError, match=r"00000.parquet, row 4: its score, 'high', cannot be compared"):
        chosen("--where=score > 0.5")
    assert chosen("--where=score > 0.5", "--invert", "--skip-bad=3") == [0, 5]
