"""`ds_train.train` in a script that defines its own task and hooks, as a notebook does."""

import json
import signal

import pytest

import ds_train
from data_tools.errors import UserError
from ds_train.commands import from_python
from tests.support.helpers import BIN, ROOT, at_most, command, curve, launcher_options
from tests.support.jobs import Started, recipe_file
from tests.support.ranks import on_ranks
from tests.support.toy_config import toy_recipe

PROGRAM = "tests.support.python_program"


def report(folder, rank=0):
    return json.loads((folder / f"report-{rank}.json").read_text())


def test_under_a_launcher_each_rank_trains_in_place_run_after_run(clips, tmp_path):
    on_ranks(at_most(2), PROGRAM, clips, tmp_path)
    assert report(tmp_path) == report(tmp_path, at_most(2) - 1)
    assert report(tmp_path)["jobs"] == [[2, False], [4, True]]
    assert report(tmp_path)["seen"] == curve(tmp_path / "run")


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["none", "deepspeed"])
def test_a_script_trains_on_two_ranks_and_gets_its_hooks_back(clips, tmp_path, launcher):
    start = (
        ["python", "-m"] if launcher == "none" else ["deepspeed", *launcher_options(at_most(2)), "--module"]
    )
    command(*start, PROGRAM, clips, tmp_path, cwd=ROOT)
    assert report(tmp_path)["jobs"] == [[2, False], [4, True]]
    assert report(tmp_path)["seen"] == curve(tmp_path / "run")
    assert report(tmp_path)["loss"] == curve(tmp_path / "run", "eval/val/loss")[-1]


@pytest.mark.full
def test_a_failed_job_raises_its_cause_in_the_caller(clips, tmp_path):
    class Objector:
        def after_step(self, event):
            raise ValueError("the hook objects")

    with pytest.raises(UserError, match="the hook objects"):
        ds_train.train(toy_recipe(clips, tmp_path / "run"), hooks=[Objector()])


@pytest.mark.full
def test_ctrl_c_saves_and_then_interrupts_the_script(clips, tmp_path):
    file = recipe_file(toy_recipe(clips, tmp_path / "run", train={"steps": 9999}, step_seconds=0.1))
    with Started(BIN / "python", "-c", f"import ds_train; ds_train.train({str(file)!r})") as script:
        script.reach("val: loss")
        script.process.send_signal(signal.SIGINT)
        script.wait()
        assert "KeyboardInterrupt" in script.output
    assert (tmp_path / "run" / "checkpoints" / "latest").is_file()


def test_overrides_may_be_python_values(clips, tmp_path):
    values = {"optim.lr": 1e-5, "optim": {"eps": 1e-9}, "data.val": [clips / "val"], "eval.at_start": True}
    texts = [*from_python._as_texts(values), *from_python._as_texts({"run.stop_after": None})]
    recipe = from_python._load(toy_recipe(clips, tmp_path, run={"stop_after": 3}), texts)
    expected = toy_recipe(clips, tmp_path, optim={"lr": 1e-5, "eps": 1e-9}, eval={"at_start": True})
    assert recipe == expected
