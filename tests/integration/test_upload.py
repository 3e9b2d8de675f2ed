"""Jobs with `checkpoint.upload` on a real S3 server: lost disks, outages and kills during an upload."""

import json
import os
import shutil
import signal
import uuid

import pytest

from ds_train.checkpoint.remote.run_copy import step_folders, whole_checkpoints
from ds_train.checkpoint.saved import SavedModel
from ds_train.recipe.registry import engine_type
from ds_train.run.folder import Run
from ds_train.tracking.status import run_status
from tests.support.frozen_task import frozen_recipe
from tests.support.helpers import BIN, ROOT, at_most, command, curve, rows_of, wait_until
from tests.support.jobs import Job, Started, recipe_file
from tests.support.many_runs import on_each
from tests.support.other_writers import ds_ckpt
from tests.support.saved_runs import contents
from tests.support.stores import PASSWORD, ftp_server, line_to_s3
from tests.support.toy_config import toy_recipe

KEYS = ("step", "loss", "grad_norm", "eval/val/loss")


def job(item, ranks):
    """Train a recipe as a job does, or delete a folder."""
    from ds_train.trainer import train

    if isinstance(item, os.PathLike):
        return ranks.on_rank_zero(lambda: shutil.rmtree(item))
    return train(item, engine_type(item), ranks)


def stored_steps(recipe):
    return [checkpoint.header["step"] for checkpoint in whole_checkpoints(Run(recipe).copy.checkpoints)]


def assert_same_run(run, reference):
    for key in KEYS:
        assert curve(run, key) == curve(reference, key), key
    assert ds_ckpt("diff", run, reference, "--optimizer") == 0


@pytest.mark.parametrize("make_recipe", [toy_recipe, pytest.param(frozen_recipe, marks=pytest.mark.full)])
def test_a_job_whose_disk_is_lost_goes_on_from_the_store(clips, s3, tmp_path, make_recipe):
    url = f"{s3}/{uuid.uuid4().hex}"
    run, parent, reference = (tmp_path / name for name in ("run", "parent", "reference"))

    def recipe(folder, upload=None, weights=None, stop_after=None):
        return make_recipe(
            clips,
            folder,
            deepspeed="zero3",
            train={"steps": 6},
            eval={"every": 2},
            init={"weights": weights},
            run={"stop_after": stop_after},
            checkpoint={"every": 2, "keep": 1, "upload": upload},
        )

    plan = [
        recipe(parent, f"{url}/parent", stop_after=1),
        recipe(reference, weights=str(parent)),
        parent,
        recipe(run, f"{url}/run", weights=f"{url}/parent", stop_after=3),
        run,
        recipe(run, f"{url}/run", weights=f"{url}/parent"),
    ]
    on_each(at_most(1 if make_recipe is toy_recipe else 2), job, plan)

    assert_same_run(run, reference)
    assert [one["step"] for one in json.loads((run / "run.json").read_text())["jobs"]] == [0, 3]
    assert f"weights: {url}/parent\n" in (run / "recipe.yaml").read_text()
    assert not (run / ".downloads").exists()
    assert stored_steps(plan[-1]) == [6]
    assert (run_status(run).state, run_status(run).total_steps) == ("finished", 6)


@pytest.mark.full
def test_outages_a_kill_during_an_upload_and_a_lost_disk_leave_the_curve_as_it_was(clips, s3, tmp_path):
    url = f"{s3}/{uuid.uuid4().hex}"
    run, reference = tmp_path / "run", tmp_path / "reference"
    # S3 takes a file of this size in parts, which a kill leaves behind.
    changes = {"ballast": 28_000_000, "train": {"steps": 40}, "data": {"remote": {"patience_seconds": 3}}}
    on_each(1, job, [toy_recipe(clips, reference, **changes)])
    recipe = toy_recipe(clips, run, checkpoint={"every": 15, "upload": url}, step_seconds=0.5, **changes)

    def open_uploads():
        store = Run(recipe).copy.url
        return store._call(lambda s3fs: s3fs.list_multipart_uploads("data"))

    def start(line):
        return Started(BIN / "ds-train", "train", file, AWS_ENDPOINT_URL=line.url)

    file = recipe_file(recipe)
    with line_to_s3() as line, start(line) as first:
        first.reach(f"step 15 is in {url}")
        assert run_status(run).state == "running"

        def kill_in_a_part(data):
            if b"step-00000030" in data[:200] and b"partNumber=2" in data[:400]:
                os.killpg(first.process.pid, signal.SIGKILL)

        line.on_sent = kill_in_a_part
        assert first.wait() == -signal.SIGKILL  # The uploading process has gone too.
    assert "ended without a report" in run_status(run).cause
    assert stored_steps(recipe) == [15] and len(step_folders(Run(recipe).copy.checkpoints)) == 2
    assert open_uploads()

    shutil.rmtree(run)
    with line_to_s3() as line, start(line) as second:
        second.reach("resuming from")
        line.is_down = True
        second.reach("the upload failed, and will be tried again")
        assert second.wait() == 1 and "but was not uploaded" in second.output
    assert run_status(run).state == "failed" and "was not uploaded" in run_status(run).cause
    assert_same_run(run, reference)

    assert (
        f"step 40 is in {url}" in command("ds-train", "train", run, "task=tests.support.toy", cwd=ROOT).stderr
    )
    assert run_status(run).state == "finished"
    assert stored_steps(recipe) == [40, 30] and not open_uploads()
    scores = json.loads(command("ds-train", "eval", url, "task=tests.support.toy", cwd=ROOT).stdout)
    assert scores["val"]["loss"] == pytest.approx(curve(reference, "eval/val/loss")[-1])


@pytest.mark.full
def test_a_stopped_job_uploads_before_it_exits_and_its_password_is_nowhere(clips, tmp_path):
    run = tmp_path / "run"
    recipe = toy_recipe(clips, run, step_seconds=0.2, train={"steps": 2000}, log={"tensorboard": True})
    (tmp_path / "ftp").mkdir()
    with ftp_server(tmp_path / "ftp") as url, Job(recipe, 2, f"checkpoint.upload={url}/run") as started:
        wait_until(lambda: (run / "metrics.jsonl").exists() and len(rows_of(run)) > 2)
        for process in started.processes():  # As Slurm does.
            process.terminate()
        assert started.wait() == 75
        assert "ftp://***@" in started.output and PASSWORD not in started.output
    assert (run_status(run).state, run_status(run).cause) == ("stopped", "a signal")
    assert SavedModel.find(tmp_path / "ftp" / "run").header == SavedModel.find(run).header
    assert not [name for name, content in contents(tmp_path).items() if PASSWORD.encode() in content]
