"""Branches keep their parent's optimizer and place in the data."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

from ds_train.checkpoint.saved import SavedModel
from ds_train.data.mixture import Mixture
from ds_train.run.folder import Run
from tests.support.helpers import at_most, curve, rows_of, tensors
from tests.support.many_runs import train_all
from tests.support.toy_config import toy_recipe

AT = 8


@pytest.fixture(scope="module")
def runs(clips, tmp_path_factory):
    """Maps a scenario's name to its recipe and report."""
    root, plan = tmp_path_factory.mktemp("branches"), []
    checkpoint = root / "parent" / "checkpoints" / f"step-{AT:08d}"

    def add(name, parent=checkpoint, **changes):
        init = {"branch": str(parent)} if parent else {}
        plan.append((name, toy_recipe(clips, root / name, init=init, **changes)))

    add("parent", None, checkpoint={"every": AT, "keep": 9, "keep_lowest": "loss"})
    add("same")
    add("moved", deepspeed="zero3")
    add("slower", optim={"lr": 0.005})
    add("longer", root / "parent", train={"steps": 30}, optim={"schedule": "constant", "cooldown": 4})
    add("smaller", train={"micro_batch": 2}, data={"lanes": 3})
    add("skipping", train={"skip": "10-16"})
    both = {
        "train": {
            "old": {"path": str(clips / "train"), "weight": 1},
            "new": {"path": str(clips / "val"), "weight": 1},
        }
    }
    add("mixed", data=both, run={"stop_after": 14})
    add("mixed", data=both, checkpoint={"keep": 9})
    add("mixed-whole", data=both)
    add("unmixed", root / "mixed" / "checkpoints" / "step-00000014")
    add("other-batch", train={"global_batch": 8, "steps": 22}, run={"stop_after": 12})
    add("other-batch", train={"global_batch": 8, "steps": 22})
    add("other-seed", run={"seed": 1})
    add("too-late", train={"skip": "8-9"})
    add("too-short", train={"steps": AT})
    plan.append((None, partial(shutil.copytree, checkpoint, root / "doomed")))
    add("orphan", root / "doomed", run={"stop_after": AT})
    plan.append((None, partial(shutil.rmtree, root / "doomed")))
    add("orphan", root / "doomed")

    reports = train_all(at_most(2), [item for _, item in plan])
    return {name: (recipe, report) for (name, recipe), report in zip(filter(all, plan), reports, strict=True)}


def folder(runs, name):
    recipe, report = runs[name]
    assert report["error"] is None
    return recipe.run.dir


def by_step(runs, name, key):
    return {row["step"]: row[key] for row in rows_of(folder(runs, name), key)}


@pytest.mark.parametrize("name", ["same", "orphan"])
def test_an_unchanged_branch_is_its_parent(runs, name):
    assert curve(folder(runs, name)) == curve(folder(runs, "parent"))[AT:]
    np.testing.assert_equal(tensors(folder(runs, name)), tensors(folder(runs, "parent")))


def test_a_branch_may_have_another_layout(runs):
    assert curve(folder(runs, "moved")) == pytest.approx(curve(folder(runs, "parent"))[AT:], rel=1e-4)


def test_a_lower_rate_applies_from_the_first_step(runs):
    parent, branch = (by_step(runs, name, "loss") for name in ("parent", "slower"))
    assert branch[AT + 1] == parent[AT + 1] and branch[AT + 2] != parent[AT + 2]
    assert by_step(runs, "slower", "lr/body")[AT + 1] == pytest.approx(
        by_step(runs, "parent", "lr/body")[AT + 1] / 4
    )


def test_a_branch_records_its_parent_and_changes(runs):
    parent, branch = (
        json.loads((folder(runs, name) / "run.json").read_text()) for name in ("parent", "slower")
    )
    assert branch["id"] != parent["id"]
    assert branch["parent"] == {
        "checkpoint": str(runs["slower"][0].init.branch),
        "run": parent["id"],
        "step": AT,
        "changes": {"optim.lr": [0.02, 0.005]},
    }
    assert json.loads((folder(runs, "orphan") / "run.json").read_text())["parent"]["step"] == AT
    assert SavedModel.find(folder(runs, "longer")).header["state"]["best"] == {}


def test_a_finished_run_goes_on_and_cools_down(runs):
    assert list(by_step(runs, "longer", "loss")) == list(range(21, 31))
    assert curve(folder(runs, "longer"), "lr/body") == pytest.approx([0.02] * 7 + [0.015, 0.01, 0.005])
    assert tensors(folder(runs, "longer"))["main.weight:step"] == 30


def test_a_smaller_micro_batch_sees_the_same_samples(runs):
    assert curve(folder(runs, "smaller"), "mean_row") == curve(folder(runs, "parent"), "mean_row")[AT:]


def test_another_batch_finishes_the_epoch_with_each_sample_once(runs):
    before = 12 * sum(curve(folder(runs, "parent"), "mean_row")[:AT])
    after = 8 * sum(curve(folder(runs, "other-batch"), "mean_row")[:13])
    assert before + after == pytest.approx(sum(range(200)))
    assert list(by_step(runs, "other-batch", "epoch_mean/loss")) == [21]
    assert by_step(runs, "other-batch", "epoch")[21] == 1


def test_skipped_steps_leave_the_others_their_own_data_and_rates(runs):
    kept = [9, 17, 18, 19, 20]
    for key in ("mean_row", "lr/body"):
        assert by_step(runs, "skipping", key) == {step: by_step(runs, "parent", key)[step] for step in kept}
    assert by_step(runs, "skipping", "skipped") == dict.fromkeys(range(10, 17), "train.skip")
    assert tensors(folder(runs, "skipping"))["main.weight:step"] == AT + len(kept)
    assert list(by_step(runs, "skipping", "epoch_mean/loss")) == [16]


def test_another_mixture_takes_each_dataset_up_where_it_was(runs):
    onward = curve(folder(runs, "parent"), "mean_row")[AT:]
    rows = rows_of(folder(runs, "mixed"))
    assert [row["stream"] for row in rows].count("new") == 6
    assert [row["mean_row"] for row in rows if row["stream"] == "old"] == onward[:6]
    new = Mixture(runs["mixed"][0], Run(runs["mixed"][0]).train).streams[1]
    first_batch = [pick.row for part in range(3) for pick in new.picks(0, part)]
    assert next(row["mean_row"] for row in rows if row["stream"] == "new") == np.mean(first_batch)
    assert curve(folder(runs, "mixed")) == curve(folder(runs, "mixed-whole"))
    # By step 14, the mixture had taken three batches of the old data.
    assert curve(folder(runs, "unmixed"), "mean_row") == onward[3:9]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("other-seed", "run.seed  0       1"),
        ("too-late", "already trained on step 8"),
        ("too-short", "starts at step 8 and ends at step 8"),
    ],
)
def test_what_a_branch_cannot_keep_is_refused(runs, name, message):
    assert message in runs[name][1]["error"]
