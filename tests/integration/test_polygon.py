"""The polygon task on real ranks, with dropout, augmentation and a matching loss that starts late."""

import numpy as np
import pytest

from ds_train.checkpoint.saved import SavedModel
from tests.support.helpers import SMALL_POLYGON, curve, tensors
from tests.support.many_runs import (
    LAYOUTS,
    Resuming,
    TaskRuns,
    exact_steps,
    train_in_16_bits,
    train_layouts,
)


class Runs(TaskRuns):
    def __init__(self, tiles, folder, steps):
        data = [f"data.{name}={tiles / name}" for name in ("train", "val")]
        settings = [*SMALL_POLYGON, *steps, "optim.lr=2e-4", "objective.matching_from_epoch=1"]
        super().__init__("polygon/tiny", [*settings, *data], folder)

    def check(self, run):
        super().check(run)
        ours, theirs = tensors(run), tensors(self.reference)
        statistics = [name for name in theirs if "running" in name]
        assert statistics
        for name in statistics:
            np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def runs(tiles, tmp_path_factory, pytestconfig):
    made = Runs(tiles, tmp_path_factory.mktemp("polygon-runs"), exact_steps(pytestconfig))
    early = made.recipe(made.reference.with_name("early"), "deepspeed=zero2", "run.stop_after=3")
    return made.with_reference(early)


def test_scorers_wait_for_their_loss_and_both_bests_are_kept(runs):
    early, late = tensors(runs.reference.with_name("early")), tensors(runs.reference)
    assert early["dustbin"] == 1 != late["dustbin"] and not late["scorers.0.conv2.bias"].any()
    assert late["scorers.1.bn3.running_mean"].all()
    assert set(SavedModel.find(runs.reference).header["state"]["best"]) == {"val/loss", "val/iou"}
    assert len(list(runs.reference.glob("previews/**/*.png"))) == 1


@pytest.mark.parametrize(("ranks", "layouts"), LAYOUTS)
def test_every_layout_gives_the_same_curve_and_statistics(runs, tmp_path, ranks, layouts):
    for run in train_layouts(runs.recipe, tmp_path, ranks, layouts):
        runs.check(run)
        assert curve(run, "eval/val/iou") == pytest.approx(curve(runs.reference, "eval/val/iou"), abs=0.01)


class TestResuming(Resuming):
    pass


@pytest.mark.full
def test_16_bit_runs_with_offload_follow_the_fp32_run(runs, tmp_path):
    for run in train_in_16_bits(runs.recipe, tmp_path):
        assert curve(run) == pytest.approx(curve(runs.reference), rel=0.02)
