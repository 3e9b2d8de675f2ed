"""When checkpoints are saved, which are kept, and what happens when they are damaged or cannot be written."""

import json
import os
import shutil
from functools import partial

import numpy as np
import pytest

from ds_train.checkpoint.saved import SavedModel, saved_checkpoints
from ds_train.checkpoint.verify import problems
from tests.support.helpers import at_most, curve, flip_byte, rows_of, tensors
from tests.support.many_runs import train_all
from tests.support.other_writers import ds_ckpt
from tests.support.toy_config import toy_recipe

NATIVE = [("zero0", "fp32"), ("zero1", "bf16"), ("zero2", "fp16"), ("zero3", "fp32")]
LAST = at_most(2) - 1
RANK_FILE = f"zero_pp_rank_{LAST}_mp_rank_00_optim_states.pt"


def cut(path, size):
    os.truncate(path, size)


DAMAGE = {
    "flipped": (RANK_FILE, partial(flip_byte, position=0.5)),
    "cut": ("mp_rank_00_model_states.pt", partial(cut, size=100)),
    "lost": (RANK_FILE, os.unlink),
    "altered-header": ("ds-train.json", partial(flip_byte, position=b"epoch_totals")),
    "empty-header": ("ds-train.json", partial(cut, size=0)),
}


def damage(run, step, kind):
    name, action = DAMAGE[kind]
    action(run / "checkpoints" / f"step-{step:08d}" / name)


@pytest.fixture(scope="module")
def runs(clips, tmp_path_factory):
    """Maps a scenario's name to its folder and the report of each of its jobs."""
    root, plan, names = tmp_path_factory.mktemp("saving"), [], []

    def add(name, **changes):
        names.append(name)
        plan.append(toy_recipe(clips, root / name, **changes))

    def copy(source, name):
        plan.append(partial(shutil.copytree, root / source, root / name))

    add("whole")
    add("foreground", checkpoint={"background": False}, run={"stop_after": 8})
    add("half", checkpoint={"every": 4}, run={"stop_after": 12})
    for kind in DAMAGE:
        copy("half", kind)
        plan.append(partial(damage, root / kind, 12, kind))
        add(kind, checkpoint={"every": 4, "keep": 9})
    copy("half", "ruined")
    plan.extend(partial(damage, root / "ruined", step, "flipped") for step in (8, 12))
    add("ruined")
    for name, rank in (("full-first", 0), ("full-last", LAST)):
        # At stage 3, every rank writes the ballast.
        settings = {"ballast": 50_000, "deepspeed": "zero3", "checkpoint": {"every": 4, "keep": 1}}
        add(name, **settings, mishaps=f"full_disk 8 {rank}", step_seconds=0.05)
        copy(name, f"{name}-as-left")
        add(name, **settings)
    kept = {
        "every": 1,
        "keep": 2,
        "keep_every": 7,
        "keep_lowest": ["eval/val/loss"],
        "keep_highest": "loss/main",
    }
    add("kept", checkpoint=kept, eval={"every": 2}, run={"stop_after": 11})
    add("kept", checkpoint=kept | {"every": 0, "keep_every": 0}, eval={"every": 2})
    add("misnamed", checkpoint={"keep_lowest": "los"})
    add("minutes", checkpoint={"every": 0, "every_minutes": 0.005, "keep": 99}, step_seconds=0.15)
    add("stop-file", mishaps=f"stop_file 6 {LAST}")
    add("stop-file")
    add("out-of-time", run={"max_minutes": 0.001})
    for name, settings in (
        ("in-evaluation", {}),
        ("in-step", {"deepspeed": "zero3", "eval": {"gather": False}}),
    ):
        best = {"checkpoint": {"keep_highest": "loss"}}
        for _ in range(3):
            add(name, **settings, **best, mishaps=["first_stop_file 0 0", "second_stop_file 20 0"])
    add("wandb", log={"wandb": "offline"}, run={"stop_after": 3})
    add("wandb", log={"wandb": "offline"}, run={"stop_after": 5})
    for preset, precision in NATIVE:
        settings = {
            "deepspeed": preset,
            "precision": precision,
            "checkpoint": {"every": 6},
            "run": {"stop_after": 12},
        }
        add(f"saved-{preset}", **settings)
        add(
            f"native-{preset}",
            **settings,
            loads_natively=str(root / f"saved-{preset}" / "checkpoints" / "step-00000006"),
        )

    reports = train_all(at_most(2), plan)
    return {
        name: (root / name, [one for other, one in zip(names, reports, strict=True) if other == name])
        for name in names
    }


def steps_in(run):
    return [SavedModel.open(path).header["step"] for path in saved_checkpoints(run / "checkpoints")]


def assert_whole(runs, name):
    run, reports = runs[name]
    assert reports[-1]["error"] is None and reports[-1]["done"]
    assert curve(run, "step") == curve(runs["whole"][0], "step")
    for key in ("loss", "eval/val/loss"):
        assert curve(run, key) == pytest.approx(curve(runs["whole"][0], key), rel=1e-5)


def test_a_background_save_holds_its_own_step(runs):
    # One job trained on while it wrote step 8, and the other ended there.
    np.testing.assert_equal(
        tensors(runs["half"][0] / "checkpoints" / "step-00000008"), tensors(runs["foreground"][0])
    )


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_is_used(runs, kind):
    run, (report,) = runs[kind]
    assert f"step-00000012/{DAMAGE[kind][0]}: " in report["messages"]
    assert f"resuming from {run}/checkpoints/step-00000008" in report["messages"]
    assert (run / "checkpoints" / "step-00000012.damaged").is_dir()
    assert steps_in(run) == [8, 12, 16, 20]
    assert_whole(runs, kind)


def test_a_run_with_no_whole_checkpoint_is_left_as_it_is(runs):
    run, (report,) = runs["ruined"]
    assert "no checkpoint is whole" in report["error"] and report["error"].count(f"{RANK_FILE}: damaged") == 2
    assert steps_in(run) == [8, 12] and len(curve(run)) == 12
    assert problems(SavedModel.find(run)) == [
        f"{run}/checkpoints/step-00000012/{RANK_FILE}: damaged: it does not match its checksum"
    ]


@pytest.mark.parametrize("name", ["full-first", "full-last"])
def test_a_full_disk_is_explained_and_harms_nothing(runs, name):
    run, (failed, _) = runs[name]
    left = run.with_name(f"{name}-as-left")
    assert (
        "step 8 could not be saved" in failed["error"]
        and "model_states.pt: File too large" in failed["error"]
    )
    assert steps_in(left) == [4] and problems(SavedModel.find(left)) == []
    assert not (left / "checkpoints" / ".partial").exists()
    assert_whole(runs, name)


def test_the_latest_the_best_and_every_kth_are_kept(runs):
    run, _ = runs["kept"]
    rows = rows_of(run, "eval/val/loss")
    lowest = min(rows, key=lambda row: row["eval/val/loss"])["step"]
    highest = max(rows, key=lambda row: row["eval/val/loss/main"])["step"]
    assert highest < 11  # So it was found by the first job, and kept by the second.
    saved = steps_in(run)
    assert set(saved) == {7, lowest, highest, *saved[-2:]} and saved[-1] == 20
    for name, step in (("best-val-loss", lowest), ("best-val-loss-main", highest), ("latest", 20)):
        assert SavedModel.find(run / "checkpoints" / name).header["step"] == step


def test_a_metric_that_evaluation_lacks_is_refused_before_the_first_step(runs):
    run, (report,) = runs["misnamed"]
    assert "keep_lowest names los, but evaluation gives only val/loss, " in report["error"]
    assert rows_of(run) == []


def test_the_clock_saves_between_due_steps(runs):
    assert len(steps_in(runs["minutes"][0])) > 2
    assert_whole(runs, "minutes")


def test_a_stop_file_stops_one_job(runs):
    run, (stopped, _) = runs["stop-file"]
    assert not stopped["done"] and "stopped by the stop file" in stopped["messages"]
    assert steps_in(run)[0] in (6, 7)
    assert_whole(runs, "stop-file")


def test_a_job_that_is_out_of_time_stops(runs):
    _, (report,) = runs["out-of-time"]
    assert not report["done"] and "stopped by run.max_minutes" in report["messages"]


@pytest.mark.parametrize("name", ["in-evaluation", "in-step"])
def test_a_stop_leaves_its_evaluation_to_the_next_job(runs, name):
    run, reports = runs[name]
    assert [report["done"] for report in reports] == [False, False, True]
    assert [("step 10, val" in one["messages"], "step 20, val" in one["messages"]) for one in reports] == [
        (False, False),
        (True, False),
        (False, True),
    ]
    assert_whole(runs, name)
    best = max(rows_of(run, "eval/val/loss"), key=lambda row: row["eval/val/loss"])["step"]
    assert SavedModel.find(run / "checkpoints" / "best-val-loss").header["step"] == best
    assert not SavedModel.find(run).header["state"]["owes_evaluation"]


def test_a_resumed_run_is_the_same_wandb_run(runs):
    run, _ = runs["wandb"]
    logs = [path.name for path in run.glob("wandb/offline-run-*/*.wandb")]
    assert logs and set(logs) == {f"run-{json.loads((run / 'run.json').read_text())['id']}.wandb"}


@pytest.mark.parametrize("preset", dict(NATIVE))
def test_deepspeeds_own_loader_opens_our_checkpoints(runs, preset):
    saved, native = runs[f"saved-{preset}"][0], runs[f"native-{preset}"][0]
    assert curve(native) == curve(saved)[6:]
    np.testing.assert_equal(tensors(native), tensors(saved))


def test_a_resharded_checkpoint_of_ours_is_still_one(runs, tmp_path):
    ds_ckpt("reshard", runs["whole"][0], tmp_path / "out", "--stage", 3, "--ranks", 5)
    assert (
        SavedModel.find(tmp_path / "out").header["state"] == SavedModel.find(runs["whole"][0]).header["state"]
    )
    assert ds_ckpt("verify", tmp_path / "out") == ds_ckpt("info", tmp_path / "out") == 0
    np.testing.assert_equal(tensors(tmp_path / "out"), tensors(runs["whole"][0]))
