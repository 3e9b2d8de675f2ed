"""Early stopping, evaluation before the first step, and users' hooks, in one start of two ranks."""

import json
from functools import partial

import pytest

from data_tools.errors import UserError
from ds_train.checkpoint.saved import SavedModel
from ds_train.recipe.registry import engine_type
from ds_train.tracking.result import read_result
from tests.support import recording_hooks
from tests.support.helpers import at_most, curve, rows_of
from tests.support.many_runs import on_each, train_all
from tests.support.toy_config import toy_recipe

# No evaluation gains this much, so step 0 stays the last improvement, and step 6 is the third after it.
PLATEAU = {"every": 2, "at_start": True, "early_stopping": {"lowest": "loss", "min_delta": 1e6}}
HOOKS = {"hooks": recording_hooks.__name__}


def patience(evaluations):
    return {**PLATEAU, "early_stopping": {**PLATEAU["early_stopping"], "patience": evaluations}}


@pytest.fixture(scope="module")
def runs(clips, tmp_path_factory):
    root = tmp_path_factory.mktemp("stopping")

    def recipe(name, **changes):
        return toy_recipe(clips, root / name, **{"train": {"steps": 10}, **changes})

    # Ten steps lower the loss, so the first weights have the highest.
    rising = {"every": 10, "at_start": True, "early_stopping": {"highest": "val/loss"}}
    plan = [
        recipe("plain", deepspeed="zero3"),
        recipe("hooked", deepspeed="zero3", eval=PLATEAU, checkpoint={"every": 5}, run=HOOKS),
        recipe("resumed", eval=PLATEAU, run={"stop_after": 4}),
        recipe("resumed", eval=PLATEAU),
        recipe("branch", eval=patience(1), init={"branch": str(root / "resumed")}),
        recipe("rising", eval=rising),
        recipe("from-0", eval=PLATEAU, init={"branch": str(root / "rising/checkpoints/best-val-loss")}),
        recipe("failing", run=HOOKS),
    ]
    reports = train_all(at_most(2), plan)
    return {one.run.dir.name: (one, report) for one, report in zip(plan, reports, strict=True)}


def folder(runs, name):
    recipe, report = runs[name]
    assert report["error"] is None and report["done"]
    return recipe.run.dir


def steps(run, key="loss"):
    return [row["step"] for row in rows_of(run, key)]


def calls(run, rank=0):
    return [json.loads(line) for line in (run / f"calls-{rank}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["hooked", "resumed"])
def test_a_run_stops_when_its_patience_is_used_up_even_across_jobs(runs, name):
    run = folder(runs, name)
    assert steps(run, "eval/val/loss") == [0, 2, 4, 6]
    result = read_result(run)
    assert (result.step, result.is_finished) == (6, True)
    assert result.stopped_early == "loss has not improved in 3 evaluations"
    best = min(rows_of(run, "eval/val/loss"), key=lambda row: row["eval/val/loss"])
    assert SavedModel.find(result.best["val/loss"]).header["step"] == best["step"]


def test_a_branch_of_a_stopped_run_counts_afresh_from_its_own_start(runs):
    run = folder(runs, "branch")
    assert steps(run, "eval/val/loss") == [6, 8]
    assert curve(run, "eval/val/loss")[0] == curve(folder(runs, "resumed"), "eval/val/loss")[-1]


def test_first_weights_that_are_the_best_are_kept_and_train_on(runs):
    assert read_result(folder(runs, "rising")).best["val/loss"].name == "step-00000000"
    assert curve(folder(runs, "from-0")) == curve(folder(runs, "resumed"))


def test_hooks_and_early_evaluations_leave_the_run_as_it_is(runs):
    assert curve(folder(runs, "hooked")) == curve(folder(runs, "plain"))[:6]


def test_hooks_see_each_step_evaluation_and_whole_checkpoint_on_every_rank(runs):
    run = folder(runs, "hooked")
    seen = {
        moment: [call for call in calls(run) if call["moment"] == moment]
        for moment in ("step", "evaluation", "save")
    }
    assert [call["loss"] for call in seen["step"]] == curve(run)
    assert [call["eval/val/loss"] for call in seen["evaluation"]] == curve(run, "eval/val/loss")
    saved = [call["step"] for call in seen["save"]]
    assert {0, 5, 6} <= set(saved) and saved == sorted(set(saved))
    assert [call["header_step"] for call in seen["save"]] == saved
    assert calls(run, at_most(2) - 1) == calls(run)
    assert curve(run, "hook/gain_size") == [1] * 6  # ZeRO-3 has gathered it.


def test_an_error_in_one_ranks_hook_ends_the_job_with_its_step_saved(runs):
    recipe, report = runs["failing"]
    assert "the hook objects" in report["error"]
    assert read_result(recipe.run.dir).step == 3


def _train_as_a_job(recipe, ranks):
    from ds_train.trainer import train

    try:
        return train(recipe, engine_type(recipe), ranks), read_result(recipe.run.dir).step
    except UserError as error:
        return str(error)


@pytest.mark.full
def test_a_stopped_run_is_finished_until_it_is_given_more_patience(clips, tmp_path):
    recipe = partial(toy_recipe, clips, tmp_path / "run")
    jobs = [recipe(eval=patience(1)), recipe(eval=patience(1)), recipe(eval=patience(2)), recipe()]
    assert on_each(1, _train_as_a_job, jobs) == [(True, 2), (True, 2), (True, 4), (True, 20)]
