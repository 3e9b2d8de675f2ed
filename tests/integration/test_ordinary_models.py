"""Any model trains as in a plain PyTorch loop, on any layout, or is refused by name."""

import re
import traceback
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch.nn import functional

from data_tools.errors import UserError
from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.first_weights import whole_model
from ds_train.run.folder import Run
from tests.support.helpers import DEVICE, at_most, curve, tensors
from tests.support.many_runs import on_each, open_trainer
from tests.support.ordinary_models import OrdinaryEngine, OrdinaryRecipe
from tests.support.precision import update_gap, with_fp16

STEPS = 6
# A large eps keeps AdamW from amplifying rounding in gradients that are really zero, as before a BatchNorm.
OPTIM = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1, "schedule": "constant", "no_decay": ["*.bias"]}
# How far a 16-bit run may lie from the plain loop: in its last loss, and as a share of the whole update.
HALF_LIMITS = {"bf16": (0.005, 0.04), "fp16": (0.0005, 0.006)}
PRESETS = ["zero0", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload"]


@dataclass(frozen=True)
class Case:
    net: str
    # The run moves to each further preset after three steps.
    presets: str
    ranks: int = 2
    recomputes: bool = False
    changes: dict = field(default_factory=dict, hash=False)
    # A pattern for the error, if the run must be refused.
    refusal: str | None = None

    def __str__(self):
        words = [self.net, *self.presets.split(), f"on{self.ranks}", *["recomputed"] * self.recomputes]
        return "-".join([*words, *(f"{key}={value}" for key, value in self.changes.items())])


def case(net, presets, ranks=2, recomputes=False, refusal=None, **changes):
    return Case(net, presets, ranks, recomputes, changes, refusal)


QUICK = [
    case("Norms", "zero1 zero3", recomputes=True, infinite_step=2),
    case("Spectral", "zero3", recomputes=True),
    case("Parametrised", "zero3"),
    case("Assorted", "zero3"),
    case("Experts", "zero1 zero0"),
    case("ByStep", "zero3 zero2"),
    case("LateExperts", "zero3", refusal=r"experts\.\d.*deepspeed=zero1"),
    case("Experts", "zero2", refusal=r"experts\.\d.*deepspeed=zero1"),
    case("OwnAverage", "zero1", refusal=r"inner\.0\.1\.mean.*--ranks=1"),
    case("Clamped", "zero1", refusal=r"rewrites last\.bias.*zero0"),
    case("Converted", "zero1 zero3", precision="bf16", refusal=r"converts its parameter last\.weight"),
]
FULL = [
    *(case(net, preset) for net in ("Norms", "Assorted", "ByStep", "CalledTwice") for preset in PRESETS),
    *(case("Norms", preset, contrastive=True, recomputes=True) for preset in ("zero0", "zero3")),
    *(case(net, "zero3", precision="bf16") for net in ("Norms", "Assorted", "Spectral", "CalledTwice")),
    *(case(net, "zero1", precision="bf16") for net in ("Norms", "Experts", "Assorted")),
    case("Experts", "zero1", precision="fp16"),
    case("Norms", "zero2", precision="fp16"),
    case("Norms", "zero2", undecodable=range(22, 190)),
    case("Spectral", "zero1 zero2", contrastive=True),
    case("Parametrised", "zero3", recomputes=True),
    case("Assorted", "zero3", recomputes=True),
    case("OwnTrain", "zero1"),
    case("WhollyEvaluating", "zero3"),
    case("Experts", "zero0 zero1", infinite_step=2),
    case("ByStep", "zero3", recomputes=True),
    case("SometimesShifted", "zero1"),
    case("SometimesShifted", "zero3", refusal=r"shift.*deepspeed=zero1"),
    case("Experts", "zero3", refusal=r"experts\.\d.*deepspeed=zero1"),
    case("MaxNorm", "zero3", refusal=r"rewrites table\.weight.*zero0"),
    case("Clamped", "zero3", refusal=r"rewrites last\.bias.*zero0"),
    case("SparseGradient", "zero1", refusal=r"table has sparse gradients"),
    case("Penalised", "zero3", refusal=r"last\.weight is used where.*deepspeed=zero2"),
    case("Penalised", "zero2"),
    *(case("Experts", preset, ranks=1) for preset in PRESETS),
    case("OwnAverage", "zero1 zero3", ranks=1, recomputes=True, infinite_step=2),
    case("OwnAverage", "zero1", ranks=1, contrastive=True),
    case("Spectral", "zero1", ranks=1, recomputes=True),
    case("MaxNorm", "zero0", ranks=1),
    case("Counting", "zero1", refusal=r"changes _extra_state.*--ranks=1"),
    case("Plain", "zero1", recomputes=True, refusal=r"checkpoint_activations=true would do nothing"),
    case("Plain", "zero1", clamps_in_absorb=True, refusal=r"absorb changes the parameter last\.bias.*zero0"),
    case("Plain", "zero3", clamps_in_absorb=True, refusal=r"absorb changes the parameter last\.bias.*zero0"),
    case("Counting", "zero1 zero3", ranks=1),
    case("Norms", "zero3", ranks=3),
    case("Experts", "zero1", ranks=3),
    case("Spectral", "zero2", ranks=3),
]
FULL = [one for one in FULL if one not in QUICK]


def with_low_loss_scale(preset, folder):
    """Finding a scale would skip steps that the plain loop takes."""
    return with_fp16(preset, folder.with_suffix(".json"), loss_scale=8)


def recipes_of(case, clips, folder):
    presets = case.presets.split()
    is_fp16 = case.changes.get("precision") == "fp16"
    return [
        OrdinaryRecipe.model_validate(
            {
                "task": "tests.support.ordinary_models",
                "net": case.net,
                "deepspeed": with_low_loss_scale(preset, folder) if is_fp16 else preset,
                "data": {
                    "train": str(clips / "train"),
                    # Evaluating would renormalise that table too, which the plain loop does not do.
                    **({} if case.net == "MaxNorm" else {"val": str(clips / "val")}),
                    "workers": 0,
                    "max_bad_samples": 1000,
                },
                # Three micro-batches, so that two ranks need a filler.
                "train": {
                    "steps": STEPS,
                    "global_batch": 12,
                    "micro_batch": 4,
                    "checkpoint_activations": case.recomputes,
                },
                "optim": OPTIM,
                "run": {"dir": str(folder), "stop_after": None if preset == presets[-1] else 3},
                "log": {"tensorboard": False},
                "eval": {"every": 2},
                **case.changes,
            }
        )
        for preset in presets
    ]


def train_or_explain(recipe, ranks):
    """Returns the refusal, or a crash's traceback, so that one case's failure does not hide the others."""
    try:
        with open_trainer(recipe, ranks) as trainer:
            trainer.train()
    except UserError as error:
        return str(error)
    except Exception:
        return traceback.format_exc()
    return None


@pytest.fixture(scope="module")
def runs(request, clips, tmp_path_factory):
    """Trains every selected case, in one launch for each number of ranks. Gives its recipe and error."""
    items = [item for item in request.session.items if item.module is request.module]
    cases, results = [item.callspec.params["case"] for item in items], {}
    for ranks in sorted({one.ranks for one in cases}):
        plan = [
            (one, recipe)
            for one in cases
            if one.ranks == ranks == at_most(ranks)
            for recipe in recipes_of(one, clips, tmp_path_factory.mktemp("ordinary"))
        ]
        errors = on_each(ranks, train_or_explain, [recipe for _, recipe in plan]) if plan else []
        for (one, recipe), error in zip(plan, errors, strict=True):
            results[one] = recipe, results.get(one, (None, None))[1] or error
    return results


def plain_loop(recipe):
    """Runs each step's micro-batches one after another. Returns the last step's loss, and the model."""
    engine, mixture = OrdinaryEngine(recipe, None), Mixture(recipe, Run(recipe).train)
    model = whole_model(engine, {}).to(DEVICE).train()
    if recipe.net == "Norms":
        model.frozen.eval()
    if recipe.net == "Assorted":
        model.future = model.future.to(DEVICE)
    groups = [
        {"params": [weight], "weight_decay": 0.0 if name.endswith(".bias") else OPTIM["weight_decay"]}
        for name, weight in model.named_parameters()
    ]
    adamw = torch.optim.AdamW(groups, lr=OPTIM["lr"], eps=OPTIM["eps"])
    for step, parts in enumerate(training_batches(engine, mixture, range(1, STEPS + 1), Ranks()), 1):
        parts = [part for part in parts if part.rows]
        if step == recipe.infinite_step or not parts:
            continue
        outputs = []
        for part in parts:
            torch.manual_seed(part.job.seed)
            outputs.append(engine.predict_batch(model, part.on(DEVICE)))
        predicted, wanted = torch.cat(outputs), torch.cat([part.on(DEVICE)["x"] for part in parts])
        loss = functional.mse_loss(predicted, wanted)
        if recipe.contrastive:
            logits = (
                3 * functional.normalize(predicted.flatten(1)) @ functional.normalize(wanted.flatten(1)).T
            )
            labels = torch.arange(len(logits), device=DEVICE)
            loss = (functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels)) / 2
        adamw.zero_grad()
        loss.backward()
        adamw.step()
    return loss.item(), model


def arrays_of(model):
    state = model.state_dict()
    return {name: value.cpu().numpy() for name, value in state.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(one, marks=pytest.mark.full) for one in FULL)], ids=str
)
def test_a_model_trains_as_in_plain_pytorch_or_is_refused_by_name(runs, case):
    if case not in runs:
        pytest.skip("too few devices")
    recipe, error = runs[case]
    if case.refusal:
        assert error and re.search(case.refusal, error), error
        return
    if error:
        pytest.fail(error)
    loss, model = plain_loop(recipe)
    trained, expected = tensors(recipe.run.dir / "checkpoints" / f"step-{STEPS:08}"), arrays_of(model)
    if recipe.precision == "fp32":
        assert curve(recipe.run.dir)[-1] == pytest.approx(loss, rel=2e-5)
        for name, array in expected.items():
            assert trained[name] == pytest.approx(array, rel=2e-5, abs=2e-5), name
        return
    # Rounding moves a few weights far, so parameters and buffers are each judged together.
    untrained = whole_model(OrdinaryEngine(recipe, None), {})
    first, parameters = arrays_of(untrained), dict(untrained.named_parameters(remove_duplicate=False))
    loss_limit, update_limit = HALF_LIMITS[recipe.precision]
    assert curve(recipe.run.dir)[-1] == pytest.approx(loss, rel=loss_limit)
    for names in (parameters.keys(), first.keys() - parameters.keys()):
        if all(np.array_equal(first[name], expected[name]) for name in names):
            assert all(np.allclose(trained[name], expected[name]) for name in names)
        else:
            assert update_gap(trained, expected, {name: first[name] for name in names}) < update_limit
