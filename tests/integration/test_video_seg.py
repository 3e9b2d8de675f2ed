"""The video-seg task on real ranks: clips, warped stills of mixed shapes and key frames, with dropout on."""

import json

import pytest

import ds_train
from ds_train.checkpoint.saved import SavedModel
from tests.support import referring
from tests.support.datasets import files_in, pack
from tests.support.helpers import DEVICE, SMALL_SEG, at_most, curve, rows_of
from tests.support.many_runs import (
    LAYOUTS,
    TWENTY_STEPS,
    Resuming,
    TaskRuns,
    assert_same_run,
    train,
    train_in_16_bits,
    train_layouts,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.full


class Runs(TaskRuns):
    def __init__(self, referred, folder):
        referring.expressions(folder, "train", {"a": 9, "b": 1, "c": 4})
        referring.jhmdb(folder)
        self.val = pack("ref-youtube-vos", folder, out=folder / "val").path
        stills = pack("refcoco", referring.refcoco(folder, images=9), out=folder / "stills").path
        self.keys = pack("jhmdb", folder, out=folder / "keys").path
        data = [f"data.train=[{referred / 'train'}, {stills}, {self.keys}]", "data.train.keys.repeat=3"]
        settings = [*SMALL_SEG, *TWENTY_STEPS, "train.global_batch=6", "train.micro_batch=2", "optim.lr=1e-4"]
        super().__init__("video-seg/tiny", [*settings, *data, f"data.val=[{self.val}, {self.keys}]"], folder)


@pytest.fixture(scope="module")
def runs(referred, tmp_path_factory):
    return Runs(referred, tmp_path_factory.mktemp("seg-runs")).with_reference()


def test_the_run_has_every_stream_and_keeps_its_best(runs):
    assert {row["stream"] for row in rows_of(runs.reference)} == {"train", "stills", "keys"}
    best = SavedModel.find(runs.reference).header["state"]["best"]["val/j_and_f"]
    assert [best["value"]] == curve(runs.reference, "eval/val/j_and_f")
    assert len(list(runs.reference.glob("previews/**/*.png"))) == 2


@pytest.mark.parametrize(("ranks", "layouts"), LAYOUTS)
def test_every_layout_gives_the_same_curve_and_scores(runs, tmp_path, ranks, layouts):
    for run in train_layouts(runs.recipe, tmp_path, ranks, layouts):
        assert_same_run(run, runs.reference)
        for key in ("eval/val/j_and_f", "eval/keys/overall_iou"):
            assert curve(run, key) == pytest.approx(curve(runs.reference, key), abs=0.1)


class TestResuming(Resuming):
    pass


def test_frozen_text_and_evaluating_without_gathering_agree_between_layouts(runs, tmp_path):
    train(1, [runs.recipe(tmp_path / "one", "model.text.frozen=true", "deepspeed=zero0")])
    train(
        2, [runs.recipe(tmp_path / "two", "model.text.frozen=true", "deepspeed=zero3", "eval.gather=false")]
    )
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_16_bit_runs_with_offload_follow_the_fp32_run(runs, tmp_path):
    for run in train_in_16_bits(runs.recipe, tmp_path):
        assert curve(run, "eval/val/loss") == pytest.approx(curve(runs.reference, "eval/val/loss"), rel=0.05)


def test_two_ranks_evaluate_and_submit_like_one(runs, tmp_path):
    on_ranks(at_most(2), "ds_train", "eval", runs.reference, "--out", tmp_path / "metrics.json")
    found = json.loads((tmp_path / "metrics.json").read_text())
    flat = {f"eval/{name}/{key}": value for name, metrics in found.items() for key, value in metrics.items()}
    assert flat == pytest.approx({key: curve(runs.reference, key)[-1] for key in flat}, rel=1e-5)
    assert {"eval/val/j_and_f", "eval/keys/ap"} < flat.keys()

    on_ranks(
        at_most(2), "ds_train", "predict", runs.reference, f"data={runs.keys}", f"out={tmp_path / 'two'}"
    )
    ds_train.load(runs.reference, device=DEVICE.type).predict(data=runs.keys, out=tmp_path / "one")
    assert files_in(tmp_path / "one")["truth.json"] == files_in(tmp_path / "two")["truth.json"]
