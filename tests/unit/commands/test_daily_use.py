"""`status`, `plot`, `train RUN_FOLDER`, `--fresh` and `predict --help`, without starting ranks."""

import json
import logging
import subprocess
import sys
import time
from contextlib import closing
from typing import Literal
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from PIL import Image

from data_tools.errors import UserError
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.store import Store
from ds_train.commands import train as train_command
from ds_train.commands.main import app
from ds_train.config import Section
from ds_train.distributed.ranks import Ranks
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.registry import built_in_predict_options, engine_type, task_names
from ds_train.run.folder import Run
from ds_train.run.lock import RunLock
from ds_train.tracking.progress import ProgressDisplay, Speed
from ds_train.training.resume import begin
from ds_train.util import byte_progress
from ds_train.util.ending import record_ending
from ds_train.util.messages import show_messages
from ds_train.util.presence import this_process
from tests.released import task
from tests.support.helpers import curve
from tests.support.saved_runs import RELEASED, add_files, contents, copy_run, save

DATA = [f"data.{split}={RELEASED / 'packed' / split}" for split in ("train", "val")]


@pytest.fixture
def run(tmp_path):
    """At step 4 of 8, which was its `run.stop_after`."""
    return copy_run(tmp_path / "run")


@pytest.fixture
def ds_train(capsys):
    def call(*arguments):
        capsys.readouterr()
        app(list(map(str, arguments)), prog_name="ds-train", standalone_mode=False)
        return capsys.readouterr().out

    show_messages()
    yield call
    logging.disable(logging.NOTSET)


@pytest.fixture
def status(ds_train, run):
    def read(*keys):
        (found,) = json.loads(ds_train("status", run, "--json"))
        return tuple(found[key] for key in keys or ("state", "cause"))

    return read


@pytest.fixture
def train(ds_train, monkeypatch):
    """Runs the command up to the start of its ranks, and returns the recipe that they would get."""
    started = []
    monkeypatch.setattr(train_command, "run_on_ranks", lambda _, __, words, *___: started.append(words))

    def call(*arguments):
        ds_train("train", *arguments)
        _, _, source, *keys = started.pop()
        return load_recipe(source, keys)

    return call


def write_lock(run, age=0.0, **process):
    (run / ".lock").mkdir(exist_ok=True)
    holder = {"state": "running", "beat": time.time() - age, "process": this_process() | process}
    (run / ".lock" / "7").write_text(json.dumps(holder))


def test_status_has_the_step_loss_speed_time_left_and_checkpoint(run, status, monkeypatch):
    assert status("state", "step", "total_steps", "checkpoint_step") == ("stopped", 4, 8, 4)
    assert status("loss") == (pytest.approx(sum(curve(run)) / 4),)
    assert status("samples_per_second") == (curve(run, "samples_per_second")[-1],)

    clock = iter([10.0, 13.0])
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: next(clock))
        speed = Speed()
        speed.step(12)
    with closing(RunLock(run)), (run / "metrics.jsonl").open("a") as metrics:
        print('{"step": 7, "lo', end="", file=metrics, flush=True)
        ProgressDisplay(8, run=run).show(6, 1.0, speed)
        assert status("state", "step", "samples_per_second", "seconds_left") == ("running", 6, 4.0, 6.0)
        assert status("checkpoint") == (str(run / "checkpoints" / "step-00000004"),)
    assert status() == ("stopped", None)


def test_a_run_is_finished_at_its_last_step_or_an_early_stop_once_that_is_evaluated(run, status):
    save(run, 5, stopped_early="val/loss has not improved")
    assert status("state", "cause", "seconds_left") == ("finished", "val/loss has not improved", 0)
    save(run, 8, owes_evaluation=True)
    record_ending(run, "stopped", "the stop file")
    assert status() == ("stopped", "the stop file")
    Store(run).amend(SavedModel.find(run).header["state"] | {"owes_evaluation": False})
    assert status() == ("finished", None)


def test_a_job_that_vanished_has_failed_here_or_on_another_machine(run, status):
    write_lock(run, machine="another", host="node7")
    assert status() == ("running", None)
    write_lock(run, age=60, machine="another", host="node7")
    assert status("state") == ("failed",) and "node7 ended without a report" in status("cause")[0]
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        pass
    write_lock(run, pid=gone.pid)
    assert status("state") == ("failed",)


def test_a_failure_shows_its_cause_until_the_next_job(run, status, ds_train):
    report = (
        "error: rank 1 on node7 failed:\nTraceback (most recent call last):\n  File x\n"
        "OSError: \x1b[2J https://me:hunter2@host/data"
    )
    record_ending(run, "failed", report)
    shown = ds_train("status", run).splitlines()
    assert shown[1].split()[:3] == [str(run), "failed", "4/8"] and shown[1].endswith("step-00000004")
    assert shown[2] == r"  rank 1 on node7 failed: OSError: \x1b[2J https://***@host/data"
    record_ending(run, "restarting", "error: rank 0 died")
    assert "running" in ds_train("status", run) and "restarting after: rank 0 died" in ds_train("status", run)
    begin(Run(load_recipe(run / "recipe.yaml", [*DATA, f"run.dir={run}"])), task.ENGINE, Ranks())
    assert status() == ("stopped", None)


def test_status_shows_the_runs_among_other_things_and_names_those(run, ds_train, capsys):
    with pytest.raises(UserError, match=r"(?s)assets: is not a run folder.*gone: no such run.*\*\*\*@h"):
        ds_train("status", run / "assets", run, run / "gone", "ftp://me:hunter2@host/run")
    assert f"{run}  stopped" in capsys.readouterr().out


def test_plot_draws_each_runs_values(run, ds_train, tmp_path, monkeypatch):
    figures = []
    savefig = Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda *given, **options: figures.append(given[0]) or savefig(*given, **options)
    )
    long = tmp_path / "_$long$"
    long.mkdir()
    rows = [
        {"step": step, "loss": 50 if step == 777 else None if step == 5 else 1} for step in range(1, 2001)
    ]
    (long / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 20')
    ds_train("plot", run, long, "--out", tmp_path / "curves.svg")

    panels = {axes.get_title(): axes for axes in figures[0].axes}
    assert list(panels) == ["loss", "eval/val/loss", "lr/body", "grad_norm", "samples_per_second"]
    assert list(panels["loss"].lines[0].get_ydata()) == curve(run)
    assert list(panels["eval/val/loss"].lines[0].get_ydata()) == curve(run, "eval/val/loss")
    assert len(panels["loss"].lines[1].get_xdata()) == 400 and panels["loss"].get_ylim()[1] >= 50
    assert {str(run), str(long)} <= set(ElementTree.parse(tmp_path / "curves.svg").getroot().itertext())

    monkeypatch.chdir(tmp_path)
    assert ds_train("plot", run, "--metric", "lr/*") == "drew lr/body, lr/head to curves.png\n"
    assert Image.open("curves.png").format == "PNG"
    with pytest.raises(UserError, match="did you mean 'grad_norm'"):
        ds_train("plot", run, "--metric", "gradnorm")
    with pytest.raises(UserError, match=r"name a file that ends in \.png"):
        ds_train("plot", run, "--out", run / "metrics.jsonl")


def test_a_run_folder_resumes_where_it_now_is_and_past_the_stop_that_it_has_reached(run, train):
    recipe = train(run, *DATA)
    assert (recipe.run.dir, recipe.run.stop_after, recipe.train.steps) == (run, None, 8)
    assert train(run, *DATA, "run.stop_after=4").run.stop_after == 4
    (run / "recipe.yaml").write_text(
        (run / "recipe.yaml").read_text().replace("stop_after: 4", "stop_after: 6")
    )
    assert train(run, *DATA).run.stop_after == 6
    with pytest.raises(UserError, match="is a checkpoint or export"):
        train(run / "checkpoints" / "step-00000004")
    with pytest.raises(UserError, match="is a folder, and not a recipe"):
        train(run / "assets")


def test_starting_afresh_sets_the_whole_run_aside_and_leaves_a_users_files(run, train):
    old = contents(run)
    run_id = json.loads(old["run.json"])["id"]
    mine = add_files(run, "slurm-1.out")
    with pytest.raises(UserError, match="add --fresh"):
        train(run, *DATA, "optim.lr=0.5")
    recipe = train(run, *DATA, "optim.lr=0.5", "--fresh")
    start = begin(Run(recipe), task.ENGINE, Ranks())
    assert (start.state.step, start.saved) == (0, None)
    aside = run / "earlier" / f"run-{run_id}"
    assert list((run / "earlier").iterdir()) == [aside] and contents(aside) == old
    assert mine.items() <= contents(run).items()
    assert begin(Run(train(aside, *DATA)), task.ENGINE, Ranks()).state.step == 4


def test_nothing_is_set_aside_by_a_mistake_a_second_job_or_a_requeue(run, train, monkeypatch):
    with pytest.raises(UserError, match="no-such"):
        train(run, *DATA, "deepspeed=no-such", "--fresh")
    with pytest.raises(UserError, match="which --fresh would move"):
        train(run, *DATA, f"init.weights={run}/checkpoints/latest", "--fresh")
    with closing(RunLock(run)), pytest.raises(UserError, match="is in use"):
        train(run, *DATA, "--fresh")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(run, *DATA, "--fresh")
    assert SavedModel.find(run).header["step"] == 4 and not (run / "earlier").exists()


def test_a_job_speaks_before_it_reads_its_recipe(ds_train, capsys):
    with pytest.raises(UserError):
        ds_train("train", "no-such.yaml")
    assert capsys.readouterr().err == "checking no-such.yaml and its data\n"


def test_slow_work_shows_its_progress_and_quick_work_does_not(run, capsys, monkeypatch):
    show_messages()
    for quiet_seconds, expected in [(60, ""), (0, "downloading s3://***@data/a: 1 MB of 3 MB\n")]:
        monkeypatch.setattr(byte_progress, "QUIET_SECONDS", quiet_seconds)
        with byte_progress.byte_progress("downloading s3://me:hunter2@data/a", 3_000_000):
            byte_progress.advance(1_000_000)
        byte_progress.advance(1)
        assert capsys.readouterr().err == expected


def test_predict_help_lists_the_keys_of_a_models_task_or_of_all(ds_train, tmp_path):
    everything = ds_train("predict", "--help")
    for name in task_names():
        options = built_in_predict_options(name)
        assert options is engine_type(load_recipe(f"{name}/tiny")).predict_options
        assert all(
            f"\n  {key}=" in everything.split(f"The keys of {name}:")[1] for key in options.model_fields
        )
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "recipe.yaml").write_text("extends: chat/tiny")
    for model in (tmp_path, "chat"):
        shown = ds_train("predict", model, "--help")
        assert "Usage" in shown and shown.count("The keys of") == 1
        assert "\n  prompt=" in shown


def test_predict_help_gives_a_users_keys_with_their_defaults_and_docstrings(ds_train, run, monkeypatch):
    class Options(Section):
        text: str
        """What to
        look for."""
        order: Literal["best", "first"] = "best"

    monkeypatch.setattr(task.ENGINE, "predict_options", Options)
    assert ds_train("predict", run, "--help").splitlines()[-2:] == [
        "  text=       Required. What to look for.",
        "  order=best  One of best, first.",
    ]
