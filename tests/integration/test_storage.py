"""Two real ranks train from adopted tars of videos and stills: local, in a bucket and on a web server."""

from functools import partial

import pytest

from data_tools.storage.location import locate
from ds_train.recipe.loading import load_recipe
from tests.support.datasets import shard, tar_of, video
from tests.support.helpers import SMALL, at_most, command, curve, flip_byte, picture, rows_of
from tests.support.many_runs import train_all
from tests.support.servers import web_server

SETTINGS = [
    *SMALL,
    "train.steps=8",
    "train.global_batch=4",
    "train.micro_batch=2",
    "eval.every=0",
    "eval.micro_batch=12",
]


@pytest.fixture
def served(tmp_path_factory):
    """A server, whose folder has a dataset with one sample that has gone bad since it was indexed."""
    root = tmp_path_factory.mktemp("served")
    for part in range(2):
        members = {}
        for at in range(8 * part, 8 * part + 8):
            members |= {f"{at}.mp4": video(10 + at)} if at % 2 else {f"{at}.jpg": picture(at)}
            members[f"{at}.txt"] = f"thing number {at} moves"
        tar_of(root / "d" / f"{part}.tar", members)
    shard("index", root / "d", root / "d")
    flip_byte(root / "d" / "0.tar", picture(4)[-40:])
    with web_server(root) as server:
        yield server


@pytest.mark.full
def test_remote_and_local_runs_give_the_same_losses(served, s3, tmp_path):
    for file in (served.folder / "d").iterdir():
        locate(f"{s3}/videos/{file.name}").write_bytes(file.read_bytes())

    def recipe(name, data, *settings):
        places = [f"run.dir={tmp_path / name}", f"data.train={data}", f"data.val={data}"]
        return load_recipe("video-text/tiny", [*SETTINGS, "data.workers=0", *places, *settings])

    plan = [
        recipe("local", served.folder / "d"),
        recipe("s3", f"{s3}/videos", "data.workers=1", f"data.remote.cache={tmp_path / 'cache'}"),
        recipe("moved", served.folder / "d", "run.stop_after=3"),
        partial((served.folder / "faults").write_text, "ok 503 ok drop no-range ok cut"),
        recipe("moved", f"{served.url}/d"),
    ]
    assert [report["error"] for report in train_all(at_most(2), plan)] == [None] * 4
    for name in ("s3", "moved"):
        assert curve(tmp_path / name) == curve(tmp_path / "local") and len(curve(tmp_path / name)) == 8
        assert [sample["key"] for sample in curve(tmp_path / name, "bad_sample")] == ["4"]
    assert curve(tmp_path / "s3", "eval/videos/loss") == curve(tmp_path / "local", "eval/d/loss")
    assert len(list((tmp_path / "cache").glob("*.shard"))) == 2


@pytest.mark.full
def test_an_outage_that_one_rank_meets_stops_the_job_and_blames_no_sample(served, tmp_path):
    (served.folder / "faults").write_text("ok " * 100 + "tars:503")
    patience = ["data.remote.patience_seconds=0", "data.remote.read_ahead_mb=0.001", "train.steps=200"]
    places = [f"run.dir={tmp_path}", f"data.train={served.url}/d", "data.workers=1"]
    result = command(
        "ds-train",
        "train",
        "video-text/tiny",
        f"--ranks={at_most(2)}",
        *SETTINGS,
        *patience,
        *places,
        check=False,
        timeout=240,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.count("the storage still fails") == 1
    assert {row["bad_sample"]["key"] for row in rows_of(tmp_path, "bad_sample")} <= {"4"} and curve(tmp_path)
