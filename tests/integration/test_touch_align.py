"""The touch-align task on real ranks, with augmentation and the universal ramp on, and modalities missing."""

import json
from itertools import pairwise

import numpy as np
import pytest

import ds_train
from data_tools.generators import presses
from ds_train.data.loader import step_jobs
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.run.folder import Run
from tests.support.helpers import DEVICE, SMALL_TOUCH, at_most, curve, dataset_of, rows_of, tensors
from tests.support.many_runs import (
    TWENTY_STEPS,
    Resuming,
    TaskRuns,
    assert_same_run,
    exact_steps,
    train,
    train_in_16_bits,
    train_layouts,
)
from tests.support.ranks import on_ranks
from tests.support.servers import web_server

# The loss terms that may move each part.
MOVED_BY = {
    "decoder.still_head.": {"mae_stills"},
    "decoder.clip_head.": {"mae_clips"},
    "decoder.layers.": {"mae_stills", "mae_clips"},
    "vision.": {"touch_vision"},
    "log_scale": {"touch_vision", "touch_text"},
    "matcher.": {"matching"},
    "touch.output_norm.": {"touch_vision", "touch_text", "matching"},
}


def thinned(folder, count, share):
    """Presses of which only this share keep their photo and caption."""
    records = [
        presses.make_press((f"{folder.name}{at // 3}", list(presses.SENSORS)[at % 3])) for at in range(count)
    ]
    for record in records[round(share * count) :]:
        record.windows = [window._replace(photo=None) for window in record.windows]
        for annotation in record.annotations:
            annotation.pop("caption", None)
    return dataset_of(folder, records, {"sensors": list(presses.SENSORS)}).path


class Runs(TaskRuns):
    def __init__(self, touches, folder):
        self.val = touches / "val"
        self.data = {
            "full": touches / "val",
            "sparse": thinned(folder / "sparse", 18, 0.2),
            "bare": thinned(folder / "bare", 6, 0),
        }
        data = [f"data.train.{name}.path={path}" for name, path in self.data.items()]
        settings = [
            *SMALL_TOUCH,
            *TWENTY_STEPS,
            "data.mix=weighted",
            "optim.warmup=0",
            f"data.val={self.val}",
        ]
        super().__init__("touch-align/tiny", [*data, *settings], folder)


@pytest.fixture(scope="module")
def runs(touches, tmp_path_factory):
    return Runs(touches, tmp_path_factory.mktemp("touch-runs")).with_reference()


def test_the_run_has_all_four_streams_and_ranks_with_no_photo_or_caption(runs):
    recipe = runs.recipe(runs.reference)
    mixture, kinds, lacking = Mixture(recipe, Run(recipe).train), set(), set()
    for step in range(1, 21):
        shares = [step_jobs(mixture, step, Ranks(rank, 2)) for rank in range(2)]
        kinds.add(kind := shares[0][0].context.group)
        samples = [
            [
                mixture.datasets[pick.dataset][pick.row]
                for job in jobs
                if not job.is_filler
                for pick in job.picks
            ]
            for jobs in shares
        ]
        if "triplets" not in kind:
            lacking.add(sum(not any(one.photo or "caption" in one.fields for one in own) for own in samples))
    assert kinds == {"stills", "clips", "still-triplets", "clip-triplets"} and lacking == {0, 1, 2}


def assert_only_used_parts_move(run):
    states = [tensors(path) for path in sorted((run / "checkpoints").glob("step*"))]
    rows, rested = rows_of(run)[1:], set()
    for row, (before, after) in zip(rows, pairwise(states), strict=True):
        for prefix, terms in MOVED_BY.items():
            is_used = any(f"loss/{term}" in row for term in terms)
            names = [name for name in before if name.startswith(prefix)]
            assert any(not np.array_equal(before[name], after[name]) for name in names) == is_used, (
                row,
                prefix,
            )
            rested |= set() if is_used else {prefix}
    assert rested == MOVED_BY.keys()


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, ["zero2 2 true"]),
        pytest.param(
            2,
            [
                "zero0 2 false",
                "zero1 0 true",
                "zero3 0 false",
                "zero3 2 true",
                "zero2-offload 0 false",
                "zero3-offload 2 false",
            ],
            marks=pytest.mark.full,
        ),
        pytest.param(1, ["zero3 0 false"], marks=pytest.mark.full),
        pytest.param(3, ["zero2 0 false", "zero3 0 false"], marks=pytest.mark.full),
    ],
)
def test_every_layout_gives_the_same_curve_and_rests_unused_heads(runs, tmp_path, ranks, layouts):
    for run in train_layouts(
        runs.recipe, tmp_path, ranks, layouts, "checkpoint.every=1", "checkpoint.keep=20"
    ):
        runs.check(run)
        assert curve(run, "grad_norm") == pytest.approx(curve(runs.reference, "grad_norm"), rel=1e-3)
        assert_only_used_parts_move(run)


@pytest.mark.parametrize(
    ("ranks", "presets"),
    [
        (2, ["zero3"]),
        pytest.param(2, ["zero0", "zero2"], marks=pytest.mark.full),
        pytest.param(3, ["zero3"], marks=pytest.mark.full),
    ],
)
def test_global_negatives_give_the_run_of_one_large_batch(runs, tmp_path, ranks, presets, pytestconfig):
    same = (*exact_steps(pytestconfig), "data.mix=pooled", "data.lanes=3", "eval.micro_batch=12")
    large = runs.recipe(tmp_path / "large", *same, "train.micro_batch=12", "deepspeed=zero0")
    train(
        ranks,
        [
            large,
            *(
                runs.recipe(tmp_path / one, *same, "objective.negatives=global", f"deepspeed={one}")
                for one in presets
            ),
        ],
    )
    assert {"loss/touch_vision", "loss/touch_text"} <= set().union(*rows_of(tmp_path / "large"))
    for preset in presets:
        assert_same_run(tmp_path / preset, tmp_path / "large", tolerance=1e-4)  # Another micro-batch.
        assert curve(tmp_path / preset, "grad_norm") == pytest.approx(
            curve(tmp_path / "large", "grad_norm"), rel=1e-3
        )


def test_a_run_resumes_bit_for_bit_from_a_web_server(runs, tmp_path):
    with web_server(runs.data["sparse"].parent) as server:
        remote = [f"data.train.{name}.path={server.url}/{name}" for name in ("sparse", "bare")]
        train(
            1,
            [
                runs.recipe(tmp_path, "deepspeed=zero0", *changes)
                for changes in (["run.stop_after=7"], remote)
            ],
        )
    assert_same_run(tmp_path, runs.reference)


class TestResuming(Resuming):
    pass


@pytest.mark.full
@pytest.mark.parametrize("setting", ["objective.stage=1", "objective.mae=false"])
def test_stage_1_and_stage_2_without_mae_agree_between_layouts(runs, tmp_path, setting):
    train(1, [runs.recipe(tmp_path / "zero0", setting, "deepspeed=zero0")])
    train(
        2, [runs.recipe(tmp_path / preset, setting, f"deepspeed={preset}") for preset in ("zero2", "zero3")]
    )
    for preset in ("zero2", "zero3"):
        assert_same_run(tmp_path / preset, tmp_path / "zero0")


@pytest.mark.full
def test_16_bit_runs_with_offload_and_global_negatives_follow_the_fp32_run(runs, tmp_path):
    def recipe(run, *changes):
        return runs.recipe(run, "objective.negatives=global", *changes)

    train(1, [recipe(tmp_path / "fp32")])
    for run in train_in_16_bits(recipe, tmp_path):
        for key in ("loss", "eval/val/loss"):
            assert curve(run, key) == pytest.approx(curve(tmp_path / "fp32", key), rel=0.05), (run.name, key)


def test_two_ranks_evaluate_and_embed_like_one(runs, tmp_path):
    on_ranks(at_most(2), "ds_train", "eval", runs.reference, "--out", tmp_path / "metrics.json")
    logged = {
        key.removeprefix("eval/val/"): value
        for key, value in rows_of(runs.reference, "eval/val/loss")[-1].items()
    }
    assert {"step": 20, **json.loads((tmp_path / "metrics.json").read_text())["val"]} == pytest.approx(
        logged, rel=1e-5
    )

    on_ranks(at_most(2), "ds_train", "predict", runs.reference, f"out={tmp_path / 'two.npz'}")
    ds_train.load(runs.reference, device=DEVICE.type).predict(out=tmp_path / "one.npz")
    one, two = (np.load(tmp_path / name) for name in ("one.npz", "two.npz"))
    assert list(one["ids"]) == list(two["ids"]) and len(one["ids"]) == 63
    np.testing.assert_allclose(one["embeddings"], two["embeddings"], atol=1e-5)
