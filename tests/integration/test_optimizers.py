"""SGD, Muon and the moving average on real ranks, against torch's own optimizers in one process."""

from functools import cache

import numpy as np
import pytest
import torch

import ds_train
from ds_train.checkpoint.saved import SavedModel
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.first_weights import first_model
from ds_train.run.folder import Run
from ds_train.training.evaluation import DatasetPass
from ds_train.training.plain_loop import train_plainly
from tests.support.helpers import DEVICE, at_most, curve, tensors
from tests.support.many_runs import train
from tests.support.other_writers import ds_ckpt
from tests.support.toy import ToyEngine
from tests.support.toy_config import toy_recipe

STEPS = 8
OPTIMIZERS = {
    "adamw": {"ema": 0.8},
    "sgd": {"name": "sgd", "ema": 0.8},
    "sgd-0": {"name": "sgd", "momentum": 0},
    "muon": {"name": "muon", "ema": 0.8},
}
# An optimizer, the preset of the first half of the run, that of the second, and the precision.
QUICK = ["muon zero0 zero2 fp32", "muon zero1 zero3 fp32", "sgd zero3 zero1 fp32"]
FULL = [
    "muon zero2-offload zero3-offload fp32",
    "muon zero3 zero0 fp32",
    "sgd zero0 zero2-offload fp32",
    "sgd-0 zero2 zero3 fp32",
    "adamw zero3-offload zero2 fp32",
    "muon zero3 zero1 bf16",
    "muon zero1 zero3-offload bf16",
    "sgd zero1 zero2 bf16",
]
CASES = [*QUICK, *(pytest.param(case, marks=pytest.mark.full) for case in FULL)]


def recipe_of(clips, folder, optimizer, **changes):
    usual = {"train": {"steps": STEPS}, "eval": {"every": 2}, "checkpoint": {"every": 2, "keep": 9}}
    return toy_recipe(clips, folder, optim=OPTIMIZERS[optimizer], **usual | changes)


@pytest.fixture(scope="module")
def root(request, clips, tmp_path_factory):
    """The folder of all runs. Each case starts on two ranks, and with --full it ends on three."""
    root = tmp_path_factory.mktemp("optimizers")
    is_full = request.config.getoption("--full")
    starts, ends = [], []
    for case in QUICK + FULL * is_full:
        optimizer, first, second, precision = case.split()
        run = (clips, root / case, optimizer)
        starts.append(recipe_of(*run, deepspeed=first, precision=precision, run={"stop_after": STEPS // 2}))
        ends.append(recipe_of(*run, deepspeed=second, precision=precision))
    best = {"every": 2, "keep": 9, "keep_lowest": "ema/loss"}
    parted = {"deepspeed": "zero3", "eval": {"every": 2, "gather": False}, "checkpoint": best}
    branch = {"branch": str(root / "whole" / "checkpoints" / "step-00000004")}
    starts += [
        recipe_of(clips, root / "whole", "muon", **parted),
        recipe_of(clips, root / "same", "muon", init=branch, deepspeed="zero3", eval={"every": 0}),
        recipe_of(clips, root / "switched", "adamw", init=branch, run={"stop_after": 5}),
    ]
    train(at_most(2), starts if is_full else starts + ends)
    if is_full:
        train(at_most(3), ends)
    return root


@pytest.fixture(scope="module")
def plainly(clips, tmp_path_factory):
    @cache
    def run(optimizer):
        recipe = recipe_of(clips, tmp_path_factory.mktemp("plain"), optimizer)
        engine = ToyEngine(recipe, None)
        model = first_model(engine).whole()
        plain = train_plainly(engine, model, Mixture(recipe, Run(recipe).train), torch.device(DEVICE))
        return plain, {name: tensor.detach().cpu().numpy() for name, tensor in model.named_parameters()}

    return run


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_moves_to_another_layout_matches_torchs_optimizers_and_a_plain_average(
    root, plainly, case
):
    optimizer, *_, precision = case.split()
    plain, weights = plainly(optimizer)
    found = tensors(root / case)
    # Muon rounds to bf16, where a gradient's last bit may change an update by 1%. A step moves 0.004.
    tolerance = 0.03 if precision == "bf16" else 2e-4 if optimizer == "muon" else 1e-5
    assert curve(root / case) == pytest.approx(list(plain.losses.values()), rel=tolerance)
    assert bool(plain.averages) == ("ema" in OPTIMIZERS[optimizer])
    for name, expected in (weights | {f"{name}:ema": one for name, one in plain.averages.items()}).items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("case", ["whole", *(case for case in CASES if "sgd-0" not in str(case))])
def test_evaluation_reports_what_the_exported_average_scores(root, case, tmp_path):
    assert not ds_ckpt("export", root / case, tmp_path / "ema", "--ema")
    loaded = ds_train.load(tmp_path / "ema", device=DEVICE)
    engine, dataset = ToyEngine(loaded.recipe, None), Run(loaded.recipe).val["val"]
    scores = DatasetPass(engine, loaded.model, dataset, Ranks(device=torch.device(DEVICE)), print).losses()
    tolerance = 0.01 if "bf16" in case else 1e-5
    assert curve(root / case, "eval/val/ema/loss")[-1] == pytest.approx(scores["loss"], rel=tolerance)
    assert curve(root / case, "eval/val/loss")[-1] != pytest.approx(scores["loss"], rel=3 * tolerance)


def test_a_branch_that_never_evaluates_the_average_ends_with_the_same_bits(root):
    assert not ds_ckpt("diff", root / "whole", root / "same", "--optimizer")


def test_the_best_checkpoint_may_be_chosen_by_the_average(root):
    best = SavedModel.find(root / "whole").header["state"]["best"]["val/ema/loss"]
    assert best["value"] == min(curve(root / "whole", "eval/val/ema/loss"))


def test_a_branch_to_adamw_starts_afresh_only_for_muons_matrices(root):
    before = tensors(root / "whole" / "checkpoints" / "step-00000004")
    after, unchanged = tensors(root / "switched"), {"rtol": 1e-3}
    name = "blocks.0.0.weight"
    rate = curve(root / "switched", "lr/body")[-1]
    # AdamW's first step moves every value by the learning rate, and leaves moments of one gradient.
    np.testing.assert_allclose(np.abs(after[name] - before[name] * (1 - 0.1 * rate)), rate, **unchanged)
    np.testing.assert_allclose(after[f"{name}:exp_avg"] ** 2, 10 * after[f"{name}:exp_avg_sq"], **unchanged)
    assert (after["main.weight:exp_avg_sq"] >= 0.999 * before["main.weight:exp_avg_sq"]).all()
    np.testing.assert_allclose(
        after[f"{name}:ema"], 0.8 * before[f"{name}:ema"] + 0.2 * after[name], atol=1e-6
    )


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_resharding_keeps_momentum_and_the_average(root, stage, tmp_path, capsys):
    assert not ds_ckpt("reshard", root / "whole", tmp_path / "out", "--stage", stage, "--ranks", 3)
    assert not ds_ckpt("verify", tmp_path / "out")
    assert not ds_ckpt("diff", root / "whole", tmp_path / "out", "--optimizer")
    ds_ckpt("info", tmp_path / "out")
    assert f"98 values at step {STEPS}, muon_momentum, ema" in capsys.readouterr().out


def test_the_mean_of_checkpoints_of_two_layouts_is_an_export(root, tmp_path):
    checkpoints = sorted((root / QUICK[1] / "checkpoints").glob("step-*"))
    assert not ds_ckpt("average", *checkpoints, tmp_path / "mean")
    states = [tensors(checkpoint) for checkpoint in checkpoints]
    for name, found in ds_train.load(tmp_path / "mean").model.state_dict().items():
        np.testing.assert_allclose(found, np.mean([state[name] for state in states], axis=0), atol=2e-7)
    assert SavedModel.find(tmp_path / "mean").header["mean_of_steps"] == [2, 4, 6, 8]
