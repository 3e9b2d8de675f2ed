"""The core's rules at every ZeRO stage and precision, on two real ranks."""

import itertools
import json

import numpy as np
import pytest
import torch

from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.schedule import learning_rate
from ds_train.run.folder import Run
from tests.support.helpers import DEVICE, at_most, curve, rows_of, tensors
from tests.support.many_runs import train_all
from tests.support.other_writers import ds_ckpt
from tests.support.precision import assert_follows_fp32, with_fp16
from tests.support.toy import ToyEngine
from tests.support.toy_config import toy_recipe

PRESETS = ["zero0", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload"]
LAYOUTS = list(itertools.product(PRESETS, ["fp32", "bf16", "fp16"]))
HALF_LAYOUTS = [layout for layout in LAYOUTS if layout[1] != "fp32"]
# Without --full: each stage in fp32, and each 16-bit precision with ZeRO-2, with ZeRO-3 and with offload.
QUICK = [
    *((preset, "fp32") for preset in PRESETS[:4]),
    ("zero2", "bf16"),
    ("zero3-offload", "bf16"),
    ("zero2-offload", "fp16"),
    ("zero3", "fp16"),
]
# What the other 16-bit runs are compared with.
HALF_REFERENCE = {"bf16": "zero2", "fp16": "zero2-offload"}
MOVES = [("zero0", "zero3"), ("zero3", "zero1"), ("zero2", "zero0"), ("zero3-offload", "zero2-offload")]
# Without --full, test_resume.py moves and resumes runs in fp32 without offload.
QUICK_MOVES = MOVES[-1:]
QUICK_RESUMED = [("zero0", "fp32"), *QUICK[4:]]
# ZeRO options that change how parameters are laid out in the optimizer.
OWN_JSON = {
    "round-robin": {
        "stage": 2,
        "round_robin_gradients": True,
        "overlap_comm": True,
        "reduce_bucket_size": "auto",
    },
    "small-buckets": {"stage": 1, "reduce_bucket_size": 20, "contiguous_gradients": False},
    "aligned": {"stage": 2, "parameter_alignment": True},
    "sub-groups": {"stage": 3, "sub_group_size": 30, "stage3_param_persistence_threshold": 0},
}
ACCUMULATION = {"steps": 1, "global_batch": 32, "micro_batch": 1}


def each_layout(layouts, quick=QUICK):
    cases = [pytest.param(one, marks=() if one in quick else pytest.mark.full) for one in layouts]
    return pytest.mark.parametrize("layout", cases, ids="-".join)


def step_rows(recipe, step):
    stream, stream_step = Mixture(recipe, Run(recipe).train).draw(step)
    return [
        [pick.row for pick in stream.picks(stream_step, part)] for part in range(recipe.train.micro_batches)
    ]


@pytest.fixture(scope="module")
def runs(request, clips, tmp_path_factory):
    """Maps a scenario's name to its recipe and report."""
    root, plan = tmp_path_factory.mktemp("rules"), []

    def add(*name, **changes):
        plan.append((name, toy_recipe(clips, root / "_".join(name), **changes)))

    def scaled(preset, **fp16):
        return with_fp16(preset, root / f"{preset}-{len(plan)}.json", **fp16)

    is_full = request.config.getoption("--full")
    layouts = LAYOUTS if is_full else QUICK
    base = toy_recipe(clips, root)
    rows = {step: step_rows(base, step) for step in range(1, 9)}
    for preset, precision in layouts:
        layout = {"deepspeed": preset, "precision": precision}
        add("whole", preset, precision, **layout)
        if is_full or (preset, precision) in QUICK_RESUMED:
            add("resumed", preset, precision, **layout, run={"stop_after": 7})
            add("resumed", preset, precision, **layout)
        # Micro-batch 1 runs on the second rank, and the first must hear of it.
        add(
            *("poisoned", preset, precision),
            deepspeed=scaled(preset, loss_scale=8),
            precision=precision,
            infinite_loss=rows[3][1][:1],
            nan_gradient=rows[5][1][:1],
            run={"stop_after": 6},
            checkpoint={"every": 1, "keep": 9},
        )
    heavy = step_rows(toy_recipe(clips, root, train=ACCUMULATION), 1)[0][0]
    for preset, precision in (one for one in layouts if one in HALF_LAYOUTS):
        deepspeed = scaled(preset, loss_scale=1)
        add(
            "sum",
            preset,
            precision,
            deepspeed=deepspeed,
            precision=precision,
            train=ACCUMULATION,
            heavy_row=heavy,
        )
    for before, after in MOVES if is_full else QUICK_MOVES:
        add("moved", before, after, deepspeed=before, run={"stop_after": 7})
        add("moved", before, after, deepspeed=after)
    for preset in ("zero0", "zero3"):
        add("world", preset, deepspeed=preset, run={"stop_after": 7})
    for name, zero in OWN_JSON.items():
        own = {"zero_optimization": zero, "train_batch_size": "auto", "optimizer": {"type": "AdamW"}}
        (root / f"{name}.json").write_text(json.dumps(own))
        add("own", name, deepspeed=str(root / f"{name}.json"), run={"stop_after": 7})
        add("own", name, deepspeed=str(root / f"{name}.json"))
    (root / "typo.json").write_text(json.dumps({"zero_optimization": {"stage": 2, "overlap_comm": "often"}}))
    add("typo", deepspeed=str(root / "typo.json"))
    streak = [rows[step][0][0] for step in (2, 4, 5, 6)]
    add("diverged", nan_gradient=streak, run={"max_nonfinite_steps": 3})
    at_floor = scaled("zero2", initial_scale_power=2, hysteresis=1)
    everything = list(range(200))
    add(
        "floor", deepspeed=at_floor, precision="fp16", nan_gradient=everything, run={"max_nonfinite_steps": 3}
    )
    add("no-overflow", deepspeed=scaled("zero2", initial_scale_power=8), precision="fp16")
    too_high = scaled("zero2", initial_scale_power=20, hysteresis=1)
    add("overflow", deepspeed=too_high, precision="fp16", run={"max_nonfinite_steps": 1})
    add("overflow-moved", deepspeed=too_high, precision="fp16", run={"stop_after": 2})
    bad = [*rows[2][1], rows[4][0][0]]
    for preset in ("zero0", "zero3"):
        add("bad", preset, deepspeed=preset, undecodable=bad)
    add("over-budget", undecodable=bad, data={"max_bad_samples": 4, "val": None})
    add("in-step", deepspeed="zero3", eval={"gather": False}, train={"checkpoint_activations": True})
    add("decay", optim={"final_weight_decay": 2.0})
    add("changed", run={"stop_after": 2})
    add("changed", optim={"lr": 0.5})

    reports = train_all(at_most(2), [recipe for _, recipe in plan])
    later = [toy_recipe(clips, root / f"world_{preset}", deepspeed="zero2") for preset in ("zero0", "zero3")]
    later.append(toy_recipe(clips, root / "overflow-moved", deepspeed=too_high, precision="fp16"))
    assert [report["error"] for report in train_all(at_most(3), later)] == [None] * 3
    return {name: (recipe, report) for (name, recipe), report in zip(plan, reports, strict=True)}


def folder(runs, *name):
    recipe, report = runs[name]
    assert report["error"] is None
    return recipe.run.dir


def plain_loop(recipe):
    """One process, whole batches, ordinary means and AdamW, in which an unused head has no gradient."""
    engine, mixture = ToyEngine(recipe, None), Mixture(recipe, Run(recipe).train)
    model = whole_model(engine, {}).to(DEVICE)
    groups = [
        {
            "params": [weight],
            "scale": 2 if "rare" in name else 1,
            "decays": name == "rare.bias" or "bias" not in name,
        }
        for name, weight in model.named_parameters()
        if weight.requires_grad
    ]
    adamw, losses = torch.optim.AdamW(groups), []
    for done, parts in enumerate(training_batches(engine, mixture, range(1, 21), Ranks())):
        parts, outputs = [part for part in parts if part.rows], []
        for part in parts:
            torch.manual_seed(part.job.seed)
            outputs.append(model(part.on(DEVICE)["inputs"]))
        main, rare, _ = map(torch.cat, zip(*outputs, strict=True))
        inputs, is_rare = (
            torch.cat([part.on(DEVICE)[key] for part in parts]) for key in ("inputs", "is_rare")
        )
        loss = (main * model.gain - inputs[:, 0]).square().mean()
        if is_rare.any():
            loss = loss + 0.5 * (rare - inputs[:, 1])[is_rare].square().mean()
        adamw.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        final_decay = recipe.optim.final_weight_decay or 0.1
        decay = final_decay + (0.1 - final_decay) * (1 + np.cos(np.pi * done / 19)) / 2
        for group in adamw.param_groups:
            group["weight_decay"] = decay if group["decays"] else 0
            group["lr"] = learning_rate(recipe.optim, done, 20, group["scale"])
        adamw.step()
        model.mean.lerp_(inputs.mean(0), 0.1)
        losses.append(loss.item())
    return losses, model.state_dict()


@pytest.mark.parametrize(
    "name",
    [
        *(("whole", preset, "fp32") for preset in PRESETS[:4]),
        *(pytest.param(("whole", preset, "fp32"), marks=pytest.mark.full) for preset in PRESETS[4:]),
        *(
            pytest.param(("moved", *one), marks=() if one in QUICK_MOVES else pytest.mark.full)
            for one in MOVES
        ),
        *((scenario, preset) for scenario in ("world", "bad") for preset in ("zero0", "zero3")),
        *(("own", name) for name in OWN_JSON),
        ("in-step",),
        ("decay",),
    ],
    ids="-".join,
)
def test_losses_and_weights_match_a_plain_loop(runs, name):
    losses, weights = plain_loop(runs[name][0])
    assert curve(folder(runs, *name)) == pytest.approx(losses, rel=1e-5)
    saved = tensors(folder(runs, *name))
    for key, weight in weights.items():
        np.testing.assert_allclose(saved[key], weight.cpu(), atol=1e-5, err_msg=key)


@each_layout(LAYOUTS)
def test_an_idle_head_is_held_still(runs, layout):
    run = folder(runs, "whole", *layout)
    applied = [row for row in rows_of(run) if "skipped" not in row]
    used = sum("loss/rare" in row for row in applied)
    assert 0 < used < len(applied)
    assert tensors(run)["rare.weight:step"] == used
    assert tensors(run)["main.weight:step"] == len(applied)


@each_layout(LAYOUTS, QUICK_RESUMED)
def test_resuming_on_the_same_layout_is_bit_identical(runs, layout):
    whole, resumed = folder(runs, "whole", *layout), folder(runs, "resumed", *layout)
    scale = ["loss_scale"] if layout[1] == "fp16" else []
    for key in ("loss", "step", "grad_norm", "epoch_mean/loss", "eval/val/loss", *scale):
        assert curve(resumed, key) == curve(whole, key)
    np.testing.assert_equal(tensors(resumed), tensors(whole))


@each_layout([layout for layout in HALF_LAYOUTS if layout[0] != HALF_REFERENCE[layout[1]]])
def test_16_bit_runs_agree_between_stages(runs, layout):
    reference = curve(folder(runs, "whole", HALF_REFERENCE[layout[1]], layout[1]))
    assert curve(folder(runs, "whole", *layout)) == pytest.approx(reference, rel=1e-3)


@pytest.mark.parametrize(("name", "gap"), [(("whole", "zero2", "bf16"), 0.03), (("no-overflow",), 0.003)])
def test_16_bit_runs_follow_fp32(runs, name, gap):
    start = folder(runs, "poisoned", "zero0", "fp32") / "checkpoints" / "step-00000001"
    exact = folder(runs, "whole", "zero0", "fp32")
    assert_follows_fp32(folder(runs, *name), exact, start, loss=gap, gradient=gap, update=gap)


@each_layout(HALF_LAYOUTS)
def test_gradients_accumulate_in_fp32(runs, layout):
    # In 16 bits, adding 1 to 4096 changes nothing.
    assert curve(folder(runs, "sum", *layout), "grad_norm") == pytest.approx([(4096 + 31) / 32], rel=1e-6)


@each_layout(LAYOUTS)
def test_a_non_finite_step_changes_nothing_and_names_its_samples(runs, layout):
    run, recipe = folder(runs, "poisoned", *layout), runs["poisoned", *layout][0]
    after = {step: tensors(run / "checkpoints" / f"step-{step:08d}") for step in range(1, 7)}
    skipped = rows_of(run, "skipped")
    assert [(row["step"], row["skipped"]) for row in skipped] == [
        (3, "non-finite loss"),
        (5, "non-finite gradient"),
    ]
    for row in skipped:
        np.testing.assert_equal(after[row["step"]], after[row["step"] - 1])
        assert [sample["row"] for sample in row["samples"]] == np.ravel(
            step_rows(recipe, row["step"])
        ).tolist()
    assert skipped[0]["samples"][0]["id"].startswith("train-0-")
    assert all(np.isfinite(value).all() for value in after[6].values())
    assert after[6]["main.weight:step"] == 4


def test_a_run_of_non_finite_steps_stops_the_job(runs):
    recipe, report = runs["diverged",]
    assert "stopped at step 6: 3 steps in a row" in report["error"]
    assert [row["step"] for row in rows_of(recipe.run.dir, "skipped")] == [2, 4, 5, 6]


def test_overflows_are_counted_apart(runs):
    rows = rows_of(folder(runs, "overflow"))
    assert rows[0]["skipped"] == "loss scale overflow"
    assert rows[-1]["overflow_steps"] == sum("skipped" in row for row in rows) >= 3
    assert rows[-1]["loss_scale"] < rows[0]["loss_scale"] == 2**20
    assert rows[-1]["nonfinite_steps"] == 0


def test_the_same_steps_overflow_on_any_number_of_ranks(runs):
    two, three = folder(runs, "overflow"), folder(runs, "overflow-moved")
    assert curve(three, "loss_scale") == curve(two, "loss_scale")
    assert curve(three) == pytest.approx(curve(two), rel=1e-3)


def test_overflows_at_the_lowest_scale_are_non_finite_steps(runs):
    recipe, report = runs["floor",]
    assert curve(recipe.run.dir, "skipped") == ["loss scale overflow"] * 2 + ["non-finite gradient"] * 3
    assert "3 steps in a row" in report["error"]


def test_bad_samples_are_recorded_once_and_have_a_budget(runs):
    recipe = runs["bad", "zero3"][0]
    in_training = [
        sample for sample in curve(folder(runs, "bad", "zero3"), "bad_sample") if "/train/" in sample["shard"]
    ]
    assert sorted(sample["row"] for sample in in_training) == sorted(recipe.undecodable)
    assert all(sample["key"] == f"{sample['row']:09d}" for sample in in_training)
    assert "5 samples could not be used" in runs["over-budget",][1]["error"]


@pytest.mark.parametrize("name", [("whole", "zero3", "fp32"), ("in-step",), ("world", "zero0")], ids="-".join)
def test_evaluation_counts_each_sample_once_on_any_layout(runs, name):
    run = folder(runs, *name)
    assert curve(run, "eval/val/mean_row") == [np.mean(range(22))] * 2
    reference = curve(folder(runs, "whole", "zero0", "fp32"), "eval/val/loss")
    assert curve(run, "eval/val/loss") == pytest.approx(reference, rel=1e-5)


def test_epoch_means_weigh_every_sample_alike(runs):
    run = folder(runs, "whole", "zero1", "fp32")
    (epoch,) = rows_of(run, "epoch_mean/loss")
    assert epoch["step"] == 200 // 12
    assert epoch["epoch_mean/loss/main"] == pytest.approx(np.mean(curve(run, "loss/main")[: 200 // 12]))


def test_zero3_builds_the_model_partitioned(runs):
    in_step, plain = runs["in-step",][1], runs["whole", "zero2", "fp32"][1]
    assert (in_step["built_with"], plain["built_with"]) == (0, 192)


def test_a_changed_recipe_does_not_resume(runs):
    recipe, report = runs["changed",]
    assert ["optim.lr", "0.02", "0.5"] in [line.split() for line in report["error"].splitlines()]
    assert curve(recipe.run.dir, "step") == [1, 2]


def test_what_deepspeed_refuses_is_one_message(runs):
    assert "typo.json: DeepSpeed refuses overlap_comm" in runs["typo",][1]["error"]


def test_only_the_latest_checkpoints_are_kept(runs):
    checkpoints = folder(runs, "resumed", "zero0", "fp32") / "checkpoints"
    assert sorted(path.name for path in checkpoints.iterdir() if path.is_dir()) == [
        "step-00000007",
        "step-00000020",
    ]
    assert (checkpoints / "latest").read_text() == "step-00000020"


@pytest.mark.parametrize("layout", [("zero2", "bf16"), ("zero3", "fp16")], ids="-".join)
def test_exports_equal_deepspeeds_own_conversion(runs, layout, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    from safetensors.torch import load_file

    run = folder(runs, "whole", *layout)
    assert ds_ckpt("export", run, tmp_path / "export") == 0
    theirs = get_fp32_state_dict_from_zero_checkpoint(run / "checkpoints")
    ours = load_file(tmp_path / "export" / "model.safetensors")
    torch.testing.assert_close(
        ours, {name: tensor.float() for name, tensor in theirs.items()}, rtol=0, atol=0
    )
