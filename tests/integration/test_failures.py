"""Whatever ends a job on one rank, all ranks save the last finished step first."""

import json
from functools import partial

import numpy as np
import pytest

from ds_train.checkpoint.saved import SavedModel, saved_checkpoints
from tests.support.faulty import STEP
from tests.support.helpers import at_most, curve, rows_of, tensors
from tests.support.many_runs import train_all
from tests.support.toy_config import toy_recipe

RANKS = at_most(2)
IN_STEP = {"deepspeed": "zero3", "eval": {"every": 4, "gather": False}}
DIVERGING = {"run": {"max_nonfinite_steps": 2}}
# Each fault's settings, the words of its error, and the step that must be saved.
FAULTS = {
    "collate": ({"deepspeed": "zero3"}, "ZeroDivisionError: a bug in collate", STEP - 1),
    "worker": ({"data": {"workers": 1}}, "died with signal: Killed", None),
    "forward": ({}, "the model objects", STEP - 1),
    "inside": ({"deepspeed": "zero3"}, "a block objects", STEP - 1),  # On all ranks.
    "count": ({}, "'rare' is in `weights`, but not in `counts`", STEP - 1),
    "sum": ({}, "'rare' is in `weights`, but not in the sums", STEP - 1),
    "keys": ({"deepspeed": "zero0"}, "only some have 'mean_row', 'other_row'", STEP - 1),
    "evaluation": ({"deepspeed": "zero3"}, "the model objects", 4),
    "evaluation.in-step": (IN_STEP, "the model objects", 4),
    "preview": ({}, "no picture", 4),
    "diverged": (DIVERGING, "2 steps in a row had a non-finite loss", STEP + 1),
}
pytestmark = pytest.mark.skipif(RANKS < 2, reason="needs two ranks")


def mend(folder):
    folder.with_name(f"{folder.name}.mended").touch()


def note_saved(folder):
    """Keep what the failed job left, before the next one goes on."""
    steps = [int(path.name[5:]) for path in saved_checkpoints(folder / "checkpoints")]
    folder.with_name(f"{folder.name}.left").write_text(json.dumps([steps, len(rows_of(folder))]))


def lose_checkpoint(folder):
    saved_checkpoints(folder / "checkpoints")[-1].rename(folder / "lost")


@pytest.fixture(scope="module")
def runs(clips, tmp_path_factory):
    root, plan, names = tmp_path_factory.mktemp("failures"), [], []

    def add(name, **changes):
        # One micro-batch for each rank.
        usual = {"train": {"steps": 8, "global_batch": 8}, "eval": {"every": 4}}
        plan.append(toy_recipe(clips, root / name, task="tests.support.faulty", **(usual | changes)))
        names.append(name)

    add("whole")
    for name, (settings, _, _) in FAULTS.items():
        add(name, **settings)
        plan += [partial(note_saved, root / name), partial(mend, root / name)]
        if name in ("inside", "forward", "preview"):
            add(name, **settings)
    add("log")
    plan += [partial(note_saved, root / "log"), partial(mend, root / "log")]
    add("log")
    add("five-steps", run={"stop_after": STEP - 1})
    add("stuck")
    add("absorb")
    add("empty", train={"steps": 2})
    add("gap", train={"steps": 3})
    add("corrupt", undecodable=list(range(20, 200)), data={"val": None})
    add("globals.plain")
    add("globals.workers", data={"workers": 2})
    best = {"checkpoint": {"keep_highest": "loss", "keep": 1}}
    add("best", **best, run={"stop_after": 4})
    add("best", **best, eval={"every": 4, "micro_batch": 2})
    add("redone", checkpoint={"every": 2})
    plan.append(partial(lose_checkpoint, root / "redone"))
    add("redone")
    reports = train_all(RANKS, plan)
    return {
        name: (root / name, [one for other, one in zip(names, reports, strict=True) if other == name])
        for name in names
    }


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_costs_no_step(runs, name):
    run, (failed, *again) = runs[name]
    _, words, step = FAULTS[name]
    saved, logged = json.loads(run.with_name(f"{name}.left").read_text())
    assert words in failed["error"]
    assert saved == [logged] and step in (logged, None)
    if again:
        whole = runs["whole"][0]
        assert again[0]["done"]
        for key in ("loss", "eval/val/loss"):
            assert curve(run, key) == pytest.approx(curve(whole, key), rel=1e-5)
        np.testing.assert_allclose(tensors(run)["mean"], tensors(whole)["mean"], rtol=1e-6)


def test_a_diverged_run_saves_the_weights_of_its_last_good_step(runs):
    run, _ = runs["diverged"]
    assert [row["step"] for row in rows_of(run, "skipped")] == [STEP, STEP + 1]
    assert SavedModel.find(run).header["state"]["nonfinite_in_a_row"] == 2
    np.testing.assert_equal(tensors(run), tensors(runs["five-steps"][0]))


def test_a_log_that_cannot_be_written_costs_its_row_and_no_step(runs):
    run, (failed, again) = runs["log"]
    whole = runs["whole"][0]
    assert "metrics.jsonl" in failed["error"] and "No space left on device" in failed["error"]
    assert json.loads(run.with_name("log.left").read_text()) == [[STEP], STEP - 1]
    assert again["done"] and curve(run) == curve(whole)[: STEP - 1] + curve(whole)[STEP:]
    np.testing.assert_equal(tensors(run), tensors(whole))


def test_a_stop_breaks_off_one_ranks_wait_for_data_and_saves(runs):
    run, (report,) = runs["stuck"]
    assert not report["done"] and "stopped by the stop file" in report["messages"]
    assert SavedModel.find(run).header["step"] == len(rows_of(run)) == STEP - 1


def test_a_half_made_update_is_not_saved(runs):
    run, (report,) = runs["absorb"]
    assert "half absorbed" in report["error"]
    assert saved_checkpoints(run / "checkpoints") == []


def test_a_run_that_counts_nothing_fails_however_short(runs):
    run, (report,) = runs["empty"]
    assert "nothing was counted in 2 steps" in report["error"]
    assert rows_of(run) == saved_checkpoints(run / "checkpoints") == []


def test_a_step_or_evaluation_that_counts_nothing_logs_no_loss(runs):
    run, (report,) = runs["gap"]
    assert report["done"] and [row["step"] for row in rows_of(run)] == [1, 3]
    assert rows_of(run, "eval/val/loss") == [] and curve(run, "eval/val/samples") == [22]


def test_a_short_run_on_mostly_corrupt_data_fails(runs):
    assert "of 64 samples could not be used, which is more than half" in runs["corrupt"][1][0]["error"]


def test_draws_from_global_generators_do_not_depend_on_workers(runs):
    plain, workers = (runs[f"globals.{name}"][0] for name in ("plain", "workers"))
    for key in ("loss", "eval/val/loss"):
        assert curve(workers, key) == curve(plain, key) != curve(runs["whole"][0], key)


def test_a_best_metric_starts_afresh_with_another_micro_batch_and_its_checkpoint_stays(runs):
    run, _ = runs["best"]
    earlier, later = curve(run, "eval/val/loss")
    assert earlier > later
    assert SavedModel.find(run / "checkpoints" / "best-val-loss").header["step"] == 8
    assert (run / "checkpoints" / "step-00000004").is_dir()


def test_what_a_resume_does_again_is_set_aside(runs):
    run, _ = runs["redone"]
    (aside,) = (path.parent for path in run.glob("earlier/*/metrics.jsonl"))
    assert curve(run) == curve(runs["whole"][0])
    assert curve(aside) == curve(run)[6:]
    assert [path.name for path in aside.glob("previews/*")] == ["step-00000008-val.png"]
