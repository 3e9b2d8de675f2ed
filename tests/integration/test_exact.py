"""With run.deterministic, a run has the same bits on any layout. Each task's own tests check that too."""

import json
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch

from ds_train.recipe.loading import load_recipe
from ds_train.zero.ds_config import PRESETS
from tests.support.exact import assert_same_bits, changed
from tests.support.helpers import BIN, DEVICE, SMALL_OF, command, curve, rows_of, tensors, wait_until
from tests.support.jobs import Started
from tests.support.many_runs import on_each, train, train_all
from tests.support.ordinary_models import OrdinaryRecipe
from tests.support.toy_config import toy_recipe

# Five micro-batches, so that two, three and four ranks all need fillers.
BATCH = {"global_batch": 10, "micro_batch": 2}
# For each stretch of a run that moves: its ranks, its preset and whether it recomputes activations.
QUICK_MOVES = [(2, "zero3", True), (3, "zero2", False)]
ALL_MOVES = [*QUICK_MOVES, (4, "zero3", False), (2, "zero0", False), (3, "zero1", True)]
OFFLOADING = [(2, "zero2-offload", False), (3, "zero3-offload", False)] * (DEVICE.type == "cpu")


def train_still_and_moved(recipes, moves, steps_each, folder):
    """Train each recipe on one rank at ZeRO-1, and again through the moves."""

    def on(name, run, preset, recomputes, stop_after):
        recipe = recipes[name]
        config = json.loads(PRESETS[preset].read_text())
        if run == "moved":  # Many buckets, as a large model has.
            config["zero_optimization"]["reduce_bucket_size"] = 100 if "support" in recipe.task else 5000
        config["fp16"] = {"initial_scale_power": 16, "hysteresis": 1}  # High enough to overflow.
        file = folder / f"{name}-{run}-{preset}.json"
        file.write_text(json.dumps(config))
        return changed(
            recipe,
            deepspeed=str(file),
            train={"steps": steps_each * len(moves), "checkpoint_activations": recomputes, **BATCH},
            eval={"every": steps_each, "previews": 0},
            run={"dir": folder / name / run, "stop_after": stop_after, "deterministic": True},
        )

    train(1, [on(name, "still", "zero1", False, None) for name in recipes])
    for index, (ranks, preset, recomputes) in enumerate(moves, 1):
        train(ranks, [on(name, "moved", preset, recomputes, index * steps_each) for name in recipes])


def ordinary_recipe(clips, folder, net, **changes):
    values = toy_recipe(clips, folder).model_dump(include={"data", "train", "optim", "run", "log"})
    return OrdinaryRecipe(task="tests.support.ordinary_models", net=net, **values, **changes)


def small_recipes(clips, folder):
    """Models with odd sizes, tied and idle weights, running statistics and step-wide negatives."""
    toy = partial(toy_recipe, clips, folder)
    ordinary = partial(ordinary_recipe, clips, folder)
    return {
        "fp32": toy(nan_gradient=list(range(0, 200, 50))),
        "fp16": toy(precision="fp16"),
        "muon": toy(precision="bf16", optim={"name": "muon", "ema": 0.9}),
        "norms": ordinary("Norms", contrastive=True),
        "assorted": ordinary("Assorted", precision="bf16"),
        "fast-paths": ordinary("FastPaths"),
        "fast-paths-bf16": ordinary("FastPaths", precision="bf16"),
    }


@pytest.fixture(scope="module")
def small_runs(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    train_still_and_moved(small_recipes(clips, folder), QUICK_MOVES, 4, folder)
    return folder


@pytest.mark.parametrize(
    "name", ["fp32", "fp16", "muon", "norms", "assorted", "fast-paths", "fast-paths-bf16"]
)
def test_a_run_that_moves_keeps_its_bits(name, small_runs):
    assert_same_bits(small_runs / name / "moved", small_runs / name / "still")


def test_those_runs_skip_steps_and_keep_their_fingerprint_there(small_runs):
    for name, cause in (("fp32", "non-finite gradient"), ("fp16", "loss scale overflow")):
        rows = rows_of(small_runs / name / "moved")
        assert cause in [row.get("skipped") for row in rows]
        for before, row in pairwise(rows):
            assert (row["fingerprint"] == before["fingerprint"]) == ("skipped" in row)


def products_by_address(_, ranks):
    """The distinct results of some products, when one operand starts at each float of a cache line."""
    torch.manual_seed(0)
    vector = torch.randn(1000)
    matrix = torch.randn(37, 1000)
    copies = [torch.empty(1016)[start : start + 1000].copy_(vector) for start in range(16)]
    return {(*(matrix @ copy).tolist(), *(copy[None] @ matrix.T)[0].tolist()) for copy in copies}


def test_a_product_does_not_depend_on_where_its_operands_lie():
    (results,) = on_each(1, products_by_address, [None])
    assert len(results) == 1


def check_against_the_usual_mode(recipes, folder, tolerance):
    """After one step, AdamW's first moment is the clipped gradient times a constant."""
    train(
        2,
        [
            changed(
                recipe,
                deepspeed="zero2",
                train=BATCH,
                eval={"previews": 0},
                run={"dir": folder / name / str(is_exact), "stop_after": 1, "deterministic": is_exact},
            )
            for name, recipe in recipes.items()
            for is_exact in (True, False)
        ],
    )
    for name in recipes:
        runs = [folder / name / str(is_exact) for is_exact in (True, False)]
        exact, usual = (
            np.concatenate(
                [value.ravel() for key, value in sorted(tensors(run).items()) if key.endswith(":exp_avg")]
            )
            for run in runs
        )
        assert 0 <= np.linalg.norm(exact - usual) / np.linalg.norm(usual) < tolerance, name
        assert curve(runs[0], "grad_norm") == pytest.approx(curve(runs[1], "grad_norm"), rel=tolerance), name
        assert not rows_of(runs[1], "fingerprint")


def test_gradients_are_the_usual_ones_to_rounding(clips, tmp_path):
    recipes = {"toy": toy_recipe(clips, tmp_path), "norms": small_recipes(clips, tmp_path)["norms"]}
    check_against_the_usual_mode(recipes, tmp_path, 1e-5)


def task_recipes(data_of, *keys):
    return {
        task: load_recipe(f"{task}/tiny", [*SMALL_OF[task], *data_of(task), "run.tf32=false", *keys])
        for task in SMALL_OF
    }


@pytest.mark.full
def test_every_task_has_the_usual_gradients(data_of, tmp_path):
    check_against_the_usual_mode(task_recipes(data_of), tmp_path, 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_task_keeps_its_bits_through_every_layout(precision, data_of, tmp_path):
    recipes = task_recipes(data_of, f"precision={precision}")
    if precision == "fp16":
        recipes = {task: changed(recipe, run={"max_nonfinite_steps": 99}) for task, recipe in recipes.items()}
    train_still_and_moved(recipes, ALL_MOVES, 5 if precision == "fp16" else 2, tmp_path)
    for task in recipes:
        assert_same_bits(tmp_path / task / "moved", tmp_path / task / "still")


@pytest.mark.full
def test_small_models_keep_their_bits_through_every_layout(clips, tmp_path):
    recipes = small_recipes(clips, tmp_path)
    for net in ("Spectral", "Parametrised", "ByStep"):
        recipes[net] = ordinary_recipe(clips, tmp_path, net)
    train_still_and_moved(recipes, ALL_MOVES + OFFLOADING, 3, tmp_path)
    for name in recipes:
        assert_same_bits(tmp_path / name / "moved", tmp_path / name / "still")


@pytest.mark.full
def test_small_models_whose_micro_batches_use_different_weights_keep_their_bits(clips, tmp_path):
    recipes = {"experts": ordinary_recipe(clips, tmp_path, "Experts")}
    train_still_and_moved(recipes, [(3, "zero1", False), (2, "zero0", False)], 4, tmp_path)
    assert_same_bits(tmp_path / "experts" / "moved", tmp_path / "experts" / "still")


@pytest.mark.full
@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_offloading_from_a_gpu_is_refused(clips, tmp_path):
    recipe = toy_recipe(clips, tmp_path, deepspeed="zero2-offload", run={"deterministic": True})
    (report,) = train_all(1, [recipe])
    assert "cannot offload the optimizer from a GPU" in report["error"]


@pytest.mark.full
@pytest.mark.parametrize("task", SMALL_OF)
def test_200_steps_with_kills_and_moves_give_the_same_export(task, data_of, tmp_path):
    keys = [*SMALL_OF[task], *data_of(task), "precision=bf16", "run.deterministic=true", "run.restarts=0"]
    keys += ["train.steps=200", "train.global_batch=10", "train.micro_batch=2"]
    keys += ["checkpoint.every=20", "eval.every=100", "eval.previews=0"]

    def job(run, ranks, *changes):
        arguments = [f"{task}/tiny", *keys, f"run.dir={tmp_path / run}", *changes, f"--ranks={ranks}"]
        return Started(BIN / "ds-train", "train", *arguments)

    def wait_for(started, step):
        metrics = tmp_path / "moved" / "metrics.jsonl"
        wait_until(
            lambda: (
                started.process.poll() is not None
                or (metrics.exists() and f'"step": {step},' in metrics.read_text())
            ),
            1800,
        )

    with job("still", 1, "deepspeed=zero1") as still:
        for ranks, preset, killed_at in ((2, "zero1", 70), (3, "zero2", 150)):
            with job("moved", ranks, f"deepspeed={preset}", "data.workers=1") as moved:
                wait_for(moved, killed_at)
                assert moved.process.poll() is None  # Leaving the block kills it.
        with job("moved", 4, "deepspeed=zero3") as moved:
            assert moved.process.wait(1800) == 0 and "resuming from" in moved.output
        assert still.process.wait(1800) == 0

    assert_same_bits(tmp_path / "moved", tmp_path / "still")
    exports = []
    for run in ("moved", "still"):
        command("ds-ckpt", "export", tmp_path / run, tmp_path / f"{run}-export")
        exports.append(
            [file.read_bytes() for file in sorted((tmp_path / f"{run}-export").glob("*.safetensors"))]
        )
    assert exports[0] and exports[0] == exports[1]
