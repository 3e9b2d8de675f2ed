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
from ds_train.modeling.precision import DTYPES
from ds_train.run.folder import Run
from ds_train.training.evaluation import DatasetPass
from ds_train.training.plain_loop import train_plainly
from ds_train.zero.muon import Matrix, muon_step
from ds_train.zero.updates import Part
from tests.support.helpers import DEVICE, at_most, curve, tensors
from tests.support.many_runs import on_each, train
from tests.support.other_writers import ds_ckpt
from tests.support.precision import with_fp16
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
    "muon zero2 zero3 fp16",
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
        if precision == "fp16":
            first, second = (with_fp16(one, root / f"{one}.json", loss_scale=8) for one in (first, second))
        run = (clips, root / case, optimizer)
        starts.append(recipe_of(*run, deepspeed=first, precision=precision, run={"stop_after": STEPS // 2}))
        ends.append(recipe_of(*run, deepspeed=second, precision=precision))
    best = {"every": 2, "keep": 9, "keep_lowest": "ema/loss"}
    parted = {"deepspeed": "zero3", "eval": {"every": 2, "gather": False}, "checkpoint": best}
    branch = {"branch": str(root / "whole" / "checkpoints" / "step-00000004")}
    poisoned = {"deepspeed": "zero0", "nan_gradient": list(range(200))}
    starts += [
        recipe_of(clips, root / "whole", "muon", **parted),
        recipe_of(clips, root / "same", "muon", init=branch, deepspeed="zero3", eval={"every": 0}),
        recipe_of(clips, root / "switched", "adamw", init=branch, run={"stop_after": 5}),
        recipe_of(clips, root / "poisoned", "muon", init=branch, run={"stop_after": 5}, **poisoned),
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
        first = {name: tensor.detach().numpy().copy() for name, tensor in model.named_parameters()}
        plain = train_plainly(engine, model, Mixture(recipe, Run(recipe).train), DEVICE)
        return (
            plain,
            first,
            {name: tensor.detach().cpu().numpy() for name, tensor in model.named_parameters()},
        )

    return run


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_moves_to_another_layout_matches_torchs_optimizers_and_a_plain_average(
    root, plainly, case
):
    optimizer, *_, precision = case.split()
    plain, first, weights = plainly(optimizer)
    found = tensors(root / case)
    # A share of how far each tensor has moved. Muon rounds to bf16, where a last bit can count for 1%.
    tolerance = 0.1 if precision != "fp32" else 0.01 if optimizer == "muon" else 1e-4
    assert curve(root / case) == pytest.approx(list(plain.losses.values()), rel=tolerance / 5)
    assert bool(plain.averages) == ("ema" in OPTIMIZERS[optimizer])
    for name, expected in (weights | {f"{name}:ema": one for name, one in plain.averages.items()}).items():
        moved = np.linalg.norm(expected - first[name.removesuffix(":ema")])
        if name.startswith("frozen."):  # It has no master weight, so it is kept in the run's precision.
            expected = torch.from_numpy(expected).to(DTYPES[precision]).float().numpy()
        assert np.linalg.norm(found[name] - expected) <= tolerance * moved, name


@pytest.mark.parametrize("case", ["whole", *(case for case in CASES if "sgd-0" not in str(case))])
def test_evaluation_reports_what_the_exported_average_scores(root, case, tmp_path):
    assert not ds_ckpt("export", root / case, tmp_path / "ema", "--ema")
    loaded = ds_train.load(tmp_path / "ema", device=DEVICE)
    engine, dataset = ToyEngine(loaded.recipe, None), Run(loaded.recipe).val["val"]
    scores = DatasetPass(engine, loaded.model, dataset, Ranks(device=DEVICE), lambda bad: None).losses()
    tolerance = 0.01 if case.endswith("16") else 1e-5
    assert curve(root / case, "eval/val/ema/loss")[-1] == pytest.approx(scores["loss"], rel=tolerance)
    assert curve(root / case, "eval/val/loss")[-1] != pytest.approx(scores["loss"], rel=3 * tolerance)


def test_a_branch_that_never_evaluates_the_average_ends_with_the_same_bits(root):
    assert not ds_ckpt("diff", root / "whole", root / "same", "--optimizer")


def test_a_skipped_step_leaves_momentum_and_the_average_alone(root):
    assert curve(root / "poisoned", "skipped") == ["non-finite gradient"]
    assert not ds_ckpt(
        "diff", root / "whole" / "checkpoints" / "step-00000004", root / "poisoned", "--optimizer"
    )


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


def muon_on_pieces(cuts, ranks):
    """Step matrices whose pieces end at these shares of their size. Return them whole, with momentum."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"tall": (129, 31), "wide": (17, 257), "square": (65, 65), "small": (3, 5)}
    matrices, parts = [], {}
    for name, shape in shapes.items():
        values = torch.randn(3, shape[0] * shape[1], generator=generator).to(ranks.device)
        pieces = values.tensor_split([int(cut * values.shape[1]) for cut in cuts], dim=1)
        matrices.append(Matrix(name, shape, [piece.shape[1] for piece in pieces]))
        weights, gradient, momentum = pieces[ranks.rank]
        if len(weights):
            parts[name] = Part(weights, gradient, [momentum], torch.zeros(()))
    for _ in range(2):
        muon_step(matrices, parts, ranks, lr=0.1, momentum=0.95, weight_decay=0.1)
    own = {name: torch.stack([part.weights, *part.moments]).cpu() for name, part in parts.items()}
    by_rank = ranks.gather(own)
    return {name: torch.cat([held[name] for held in by_rank if name in held], dim=1) for name in shapes}


def differs_from_one_rank(cuts, ranks):
    alone, shared = muon_on_pieces([], Ranks(device=ranks.device)), muon_on_pieces(cuts, ranks)
    return [name for name in alone if not torch.equal(alone[name], shared[name])]


@pytest.mark.full
def test_muon_gives_the_same_bits_whichever_rank_holds_or_orthogonalises_a_matrix():
    layouts = [(1 / 3, 2 / 3), (0.0, 0.0), (1.0, 1.0), (0.37, 0.37)]
    assert on_each(3, differs_from_one_rank, layouts) == [[]] * len(layouts)
