"""The masked-image task on real ranks, with stochastic depth, label dropout and random crops on."""

import json

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ds_train
from ds_train.checkpoint.saved import SavedModel
from ds_train.recipe.loading import load_recipe
from tests.support.helpers import DEVICE, SMALL_IMAGES, at_most, curve, rows_of, tensors
from tests.support.jobs import check_killed_run_resumes
from tests.support.many_runs import assert_same_run, exact_steps, train
from tests.support.precision import LIMITS, assert_follows_fp32, with_fp16
from tests.support.ranks import on_ranks

PHASES = {"tokenizer": "tiny-tokenizer", "next-scale": "tiny", "masked": "tiny-masked"}
OPTIONS = ["model.drop_path=0.2", "optim.warmup=2", "optim.final_weight_decay=0.5", "inputs.crops=3"]


class Runs:
    """Each phase starts from the reference run of the one before."""

    def __init__(self, shapes, folder, steps):
        self.shapes, self.folder, self.steps = shapes, folder, steps

    def arguments(self, phase, run, *changes):
        parent = {
            "next-scale": [f"tokenizer.weights={self.folder / 'tokenizer'}"],
            "masked": [f"init.weights={self.folder / 'next-scale'}"],
        }
        data = [f"data.train={self.shapes / 'train'}", f"data.val={self.shapes / 'val'}", f"run.dir={run}"]
        settings = [*SMALL_IMAGES, *self.steps, *OPTIONS, *data, *parent.get(phase, []), *changes]
        return [f"masked-image/{PHASES[phase]}", *settings]

    def recipe(self, phase, run, *changes):
        name, *settings = self.arguments(phase, run, *changes)
        return load_recipe(name, settings)


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory, pytestconfig):
    """The references: one rank at ZeRO-0."""
    made = Runs(shapes, tmp_path_factory.mktemp("reference"), exact_steps(pytestconfig))
    train(
        1,
        [
            made.recipe(phase, made.folder / phase, "deepspeed=zero0", "log.tensorboard=true")
            for phase in PHASES
        ],
    )
    return made


def every_phase(*layouts):
    return [f"{phase} {layout}" for phase in PHASES for layout in layouts]


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, ["tokenizer zero3 0 false", "masked zero3 0 true"]),
        pytest.param(
            2,
            every_phase("zero0 2 false", "zero1 0 true", "zero2 0 false", "zero3 2 true"),
            marks=pytest.mark.full,
        ),
        pytest.param(
            2, every_phase("zero2-offload 0 false", "zero3-offload 2 false"), marks=pytest.mark.full
        ),
        pytest.param(1, every_phase("zero3 0 false"), marks=pytest.mark.full),
        pytest.param(3, every_phase("zero2 0 false", "zero3 0 false"), marks=pytest.mark.full),
    ],
)
def test_every_layout_gives_the_same_curve(runs, tmp_path, ranks, layouts):
    keys = ("deepspeed", "data.workers", "train.checkpoint_activations")
    recipes = [
        runs.recipe(phase, tmp_path / layout, *map("=".join, zip(keys, values, strict=True)))
        for layout in layouts
        for phase, *values in [layout.split()]
    ]
    train(ranks, recipes)
    for recipe in recipes:
        assert_same_run(recipe.run.dir, runs.folder / recipe.objective.phase)


@pytest.mark.full
def test_every_phase_resumes_bit_for_bit(runs, tmp_path):
    stops = ("run.stop_after=7", "run.stop_after=null")
    train(
        1,
        [runs.recipe(phase, tmp_path / phase, "deepspeed=zero0", stop) for phase in PHASES for stop in stops],
    )
    for phase in PHASES:
        assert_same_run(tmp_path / phase, runs.folder / phase)


@pytest.mark.full
@pytest.mark.parametrize("phase", PHASES)
def test_a_killed_run_resumes_bit_for_bit(runs, tmp_path, phase):
    check_killed_run_resumes(
        runs.arguments(phase, tmp_path, "deepspeed=zero0"), tmp_path, runs.folder / phase
    )


@pytest.mark.full
@pytest.mark.parametrize("phase", PHASES)
def test_a_run_resumes_on_another_layout(runs, tmp_path, phase):
    train(2, [runs.recipe(phase, tmp_path, "deepspeed=zero3", "run.stop_after=7")])
    train(3, [runs.recipe(phase, tmp_path, "deepspeed=zero1")])
    assert_same_run(tmp_path, runs.folder / phase)


@pytest.mark.full
def test_16_bit_runs_with_offload_follow_the_fp32_run(runs, tmp_path):
    # fp16's loss scale is fixed, or finding it would take some of the twenty steps.
    fp16 = with_fp16("zero2-offload", tmp_path / "fp16.json", loss_scale=128)
    layouts = {"bf16": "zero3-offload", "fp16": fp16}
    starts = [runs.recipe(phase, tmp_path / phase, "run.stop_after=1") for phase in PHASES]
    recipes = [
        runs.recipe(phase, tmp_path / f"{phase}-{precision}", f"precision={precision}", f"deepspeed={preset}")
        for phase in PHASES
        for precision, preset in layouts.items()
    ]
    train(2, [*starts, *recipes])
    for recipe in recipes:
        phase = recipe.objective.phase
        limits = LIMITS[recipe.precision]
        if phase == "tokenizer":  # Rounding changes which code is nearest, and single steps' losses jump.
            limits = limits | {"loss": 0.06}
        assert_follows_fp32(recipe.run.dir, runs.folder / phase, tmp_path / phase, **limits)
        if phase == "tokenizer":
            assert SavedModel.find(recipe.run.dir).weights()["quantizer.codebook"].dtype == np.float32


def test_tokens_cached_by_two_ranks_give_the_run_of_their_crops(runs, tmp_path):
    name, *settings = runs.arguments("next-scale", tmp_path / "unused")
    options = ["--crops", 3, "--shard-samples", 80]
    tokens = tmp_path / "train"  # The log names a dataset after its folder.
    on_ranks(at_most(2), "ds_train", "cache", name, runs.shapes / "train", tokens, *settings, *options)
    phases = ("next-scale", "masked")
    train(
        1,
        [runs.recipe(one, tmp_path / one, "deepspeed=zero0", f"data.train={tokens}") for one in phases],
    )
    for phase in phases:
        assert_same_run(tmp_path / phase, runs.folder / phase)


def test_phase_two_moves_only_the_masked_branch(runs):
    first, second = tensors(runs.folder / "next-scale"), tensors(runs.folder / "masked")
    weights = [name for name in first if ":" not in name]
    assert all(np.array_equal(first[name], second[name]) for name in weights)
    copied = [name for name in weights if name.startswith("next_scale.")]
    assert copied
    for name in copied:
        assert not np.array_equal(first[name], second[name.replace("next_scale", "masked")]), name


def test_metrics_and_previews_reach_the_folder_and_the_trackers(runs):
    last = rows_of(runs.folder / "masked")[-1]
    assert {"accuracy", "accuracy/last", "cross_entropy/scale_02", "mask_ratio"} <= last.keys()
    assert last["weight_decay"] == 0.5 and curve(runs.folder / "masked", "eval/val/mask_ratio") == [15 / 29]
    for phase, rows in (("tokenizer", 2), ("next-scale", 4), ("masked", 6)):
        preview = runs.folder / phase / "previews" / f"step-{last['step']:08d}-val.png"
        assert Image.open(preview).height == 100 * rows + 4
        (event,) = EventAccumulator(str(runs.folder / phase / "tensorboard")).Reload().Images("preview/val")
        assert (event.step, event.encoded_image_string) == (last["step"], preview.read_bytes())


def test_two_ranks_evaluate_and_sample_like_one(runs, tmp_path):
    run, asked = runs.folder / "masked", {"per_class": 2, "batch": 3, "seed": 4}
    on_ranks(at_most(2), "ds_train", "eval", run, "quality.samples=0", "--out", tmp_path / "metrics.json")
    logged = {
        key.removeprefix("eval/val/"): value for key, value in rows_of(run, "eval/val/loss")[-1].items()
    }
    found = json.loads((tmp_path / "metrics.json").read_text())["val"]
    assert {"step": len(rows_of(run)), **found} == pytest.approx(logged, rel=1e-5)

    settings = [f"{key}={value}" for key, value in asked.items()]
    on_ranks(at_most(2), "ds_train", "predict", run, f"out={tmp_path / 'two.npz'}", *settings)
    ds_train.load(run, device=DEVICE.type).predict(out=tmp_path / "one.npz", **asked)
    one, two = (np.load(tmp_path / name)["arr_0"].astype(int) for name in ("one.npz", "two.npz"))
    assert one.shape == (16, 16, 16, 3) and abs(one - two).max() <= 1
