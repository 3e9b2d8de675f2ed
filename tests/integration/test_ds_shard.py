"""ds-shard as a program of its own, and against a real S3 server."""

import json
import os
from pathlib import Path

import pytest

from data_tools.errors import UserError
from data_tools.inspect.verify import problems
from data_tools.packing import writer
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from data_tools.storage.location import locate, names_in
from tests.support.datasets import by_id, files_in, pack, shard, tar_of, write
from tests.support.helpers import command, dataset_of, flip_byte, picture, record


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_generate_and_info_run_without_torch(tmp_path):
    timing = {"env": {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}}
    imports = command("ds-shard", "generate", "video-text", tmp_path, "--train=9", "--val=3", **timing).stderr
    assert "| data_tools.cli.main" in imports and " torch" not in imports
    assert json.loads(command("ds-shard", "info", tmp_path / "train", "--json").stdout)["samples"] == 9
    failed = command("ds-shard", "info", tmp_path, check=False)
    assert failed.returncode == 1
    assert (
        failed.stderr
        == f"error: {tmp_path}: not a dataset, but it holds these: {tmp_path}/train, {tmp_path}/val\n"
    )


def test_verify_names_each_bad_shard_and_key(tmp_path):
    undecodable = Record({"id": "x"}, [("jpg", b"\xff\xd8\xff nonsense")])
    dataset_of(tmp_path / "d", [*map(record, range(9)), undecodable], shard_records=2)
    assert not list(problems(Dataset("d"), decode=False, workers=1))
    flip_byte(Path("d/shard-000000.tar"), picture((1, 0))[-40:])
    flip_byte(Path("d/shard-000001.tar"), b"ustar")
    os.truncate("d/shard-000002.tar", 2048)
    Path("d/shard-000003.tar").unlink()
    result = command("ds-shard", "verify", "d", "--decode", check=False)
    assert (result.returncode, result.stderr) == (1, "error: d: 6 problems found\n")
    expected = [
        "d/shard-000000.tar: does not match its checksum",
        "d/shard-000000.tar, key 000000001: the frame000.jpg member does not match its checksum",
        "d/shard-000001.tar: does not match its checksum",
        "d/shard-000002.tar: has 2,048 bytes",
        "d/shard-000003.tar: this shard is missing",
        "d/shard-000004.tar, key 000000009: its frame000.jpg member is unusable",
    ]
    assert [
        line[: len(start)] for line, start in zip(result.stdout.splitlines(), expected, strict=True)
    ] == expected


def stored(url):
    return {name: (locate(url) / name).read_bytes() for name in names_in(locate(url))}


def test_packing_to_s3_continues_and_gives_the_local_bytes(s3, monkeypatch):
    for number in range(6):
        write(f"in/{number}.jpg", picture(number) if number < 5 else "bad")
    url, options = f"{s3}/packed é", ["--no-shuffle", "--shard-records=2"]
    with pytest.raises(UserError, match=r"5.jpg"):
        pack("imagefolder", "in", *options, "--workers=2", out=url)
    with pytest.raises(UserError, match="no finished dataset"):
        Dataset(url)
    loaded, load = [], writer._load
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_load", lambda *given: loaded.append(given[-1].place.decode()) or load(*given))
        dataset = pack("imagefolder", "in", *options, "--skip-bad=1", out=url)
    assert loaded == ["in/4.jpg", "in/5.jpg"]
    assert by_id(dataset) == by_id(pack("imagefolder", "in", *options, "--skip-bad=1")) and stored(
        url
    ) == files_in("out")

    with pytest.raises(UserError, match="pass --overwrite"):
        pack("imagefolder", "in", out=url)
    with pytest.raises(UserError, match=r"5.jpg"):
        pack("imagefolder", "in", "--overwrite", out=url)
    assert "decode" in shard("verify", url, "--decode", "--workers=2")
    pack("imagefolder", "in", "--overwrite", "--skip-bad=1", out=url)
    assert [name for name in stored(url) if name.endswith(".tar")] == ["shard-000000.tar"]


def test_tars_in_a_bucket_are_adopted_subset_and_repacked(s3):
    locate(f"{s3}/tars/0.tar").write_bytes(
        tar_of("0.tar", {"a.jpg": picture(0), "b.jpg": picture(1)}).read_bytes()
    )
    shard("index", f"{s3}/tars", f"{s3}/tars")
    shard("subset", f"{s3}/tars", f"{s3}/some", "--where=id=b")
    assert by_id(Dataset(f"{s3}/some")) == {"b": [picture(1)]}
    assert Dataset(f"{s3}/some").manifest.shards[0].name == "../tars/0.tar"
    assert by_id(pack("webdataset", f"{s3}/tars/*.tar")) == by_id(Dataset(f"{s3}/tars"))
    with pytest.raises(UserError, match="no finished dataset"):
        Dataset("s3://no-such-bucket/x")
    with pytest.raises(UserError, match=r"no-such-bucket/x.*bucket"):
        pack("webdataset", "0.tar", out="s3://no-such-bucket/x")


def test_no_output_lands_on_or_inside_its_input_in_a_store(s3):
    for number in range(4):
        write(f"pictures/cat/{number}.jpg", picture(number))
    pack("imagefolder", "pictures", out=f"{s3}/own")
    for out in ("own/", "own/inner", "other/../own"):
        with pytest.raises(UserError, match="input"):
            shard("pack", "webdataset", f"{s3}/own", f"{s3}/{out}", "--overwrite")
    assert len(pack("webdataset", f"{s3}/own", out=f"{s3}/own-2")) == 4
    locate(f"{s3}/own/shard-000007.tar").write_bytes(b"mine")
    with pytest.raises(UserError, match=r"other files, such as shard-000007.tar"):
        pack("imagefolder", "pictures", "--overwrite", out=f"{s3}/own")
