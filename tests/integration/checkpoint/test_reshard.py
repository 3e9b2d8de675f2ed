"""A resharded checkpoint opens in DeepSpeed's own loader, and trains on as the original did."""

import json

import pytest
import torch

from data_tools.errors import UserError
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from tests.support.foreign_program import config_of
from tests.support.helpers import at_most
from tests.support.other_writers import (
    BASIC,
    CASES,
    as_fp32,
    assert_same,
    ds_ckpt,
    record_of,
    run_cases,
    zero_to_fp32,
)

# From a case on two ranks, to a stage on three.
MOVES = [
    *(("named", stage) for stage in (0, 2, 3)),
    *((f"{before}-fp32", after) for before in (1, 2, 3) for after in range(4)),
    *(("0-fp16", 0), ("2-fp16", 3), ("3-fp16", 1)),
    *(("0-bf16", 3), ("3-bf16", 2), ("bf16-optimizer", 1), ("bf16-optimizer", 3), ("2-bf16", 0)),
    *(("round-robin", 2), ("round-robin", 3), ("aligned", 2), ("sub-groups", 3), ("sub-groups", 1)),
    *(("offload", 3), ("sgd", 3)),
    *([("fused", 0)] if "fused" in CASES else []),
]
# DeepSpeed's fp16 gradients are wrong at stage 0, so across these moves only the state can be compared.
FP16_MOVES = [("0-fp16", 2), ("2-fp16", 0), *([("fused", 2)] if "fused" in CASES else [])]


def move_all(foreign, folder, ranks):
    cases = {}
    for case, stage in MOVES + FP16_MOVES:
        name = f"{case}-to-{stage}"
        assert ds_ckpt("reshard", foreign / case, folder / name, "--stage", stage, "--ranks", ranks) == 0
        cases[name] = CASES[case] | {"stage": stage, "load": str(folder / name)}
    own = BASIC["2-fp32"] | {"zero": {"round_robin_gradients": True, "parameter_alignment": True}}
    (folder / "own.json").write_text("// Its stage is the default.\n" + json.dumps(config_of(own)))
    ds_ckpt(
        "reshard", foreign / "3-fp32", folder / "own", "--ranks", ranks, "--deepspeed", folder / "own.json"
    )
    return run_cases(ranks, cases | {"own": own | {"load": str(folder / "own")}}, folder)


@pytest.fixture(scope="module", params=[3, pytest.param(1, marks=pytest.mark.full)])
def moved(request, foreign, tmp_path_factory):
    return move_all(foreign, tmp_path_factory.mktemp("moved"), at_most(request.param))


def assert_loaded(original, resumed):
    before, after = record_of(original), record_of(resumed)
    assert_same(as_fp32(after["saved"]), before["saved"])
    assert after["client"] == [["a", "b"], "a program", 3, [0, 1, 2]]
    return before, after


def assert_trains_on(original, resumed, precision):
    before, after = assert_loaded(original, resumed)
    # Three more steps move weights by up to 0.03, and fresh moments would change that by about as much.
    gap = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 3e-3}[precision]
    torch.testing.assert_close(after["later"], before["later"], rtol=0, atol=gap)


@pytest.mark.parametrize(("case", "stage"), MOVES)
def test_deepspeed_loads_it_and_trains_on(foreign, moved, case, stage):
    assert ds_ckpt("diff", foreign / case, moved / f"{case}-to-{stage}", "--optimizer") == 0
    assert_trains_on(foreign / case, moved / f"{case}-to-{stage}", CASES[case]["precision"])


def test_the_loading_configuration_decides_the_layout(foreign, moved):
    assert_trains_on(foreign / "3-fp32", moved / "own", "fp32")


@pytest.mark.parametrize(("case", "stage"), [("2-fp16", 3), ("3-fp16", 1), *FP16_MOVES])
def test_fp16_state_and_loss_scale_carry_over(foreign, moved, case, stage):
    assert ds_ckpt("diff", foreign / case, moved / f"{case}-to-{stage}", "--optimizer") == 0
    assert_loaded(foreign / case, moved / f"{case}-to-{stage}")
    assert (
        record_of(moved / f"{case}-to-{stage}")["saved_scale"]
        == record_of(foreign / case)["saved_scale"]
        != 16
    )


@pytest.mark.parametrize(("case", "stage"), [("3-fp32", 2), ("2-fp32", 3)])
def test_zero_to_fp32_reads_it(foreign, moved, case, stage):
    theirs = zero_to_fp32(moved / f"{case}-to-{stage}")
    assert_same(theirs, record_of(foreign / case)["saved"])


def test_reordered_groups_are_put_back_in_the_programs_order(foreign, moved):
    def order(folder):
        return [list(group.parameters) for group in ZeroCheckpoint(folder / "global_step3").groups]

    assert order(foreign / "round-robin") == order(moved / "own") == order(foreign / "3-fp32")


def test_more_ranks_than_values_leave_some_empty(foreign, tmp_path):
    for stage in (2, 3):
        ds_ckpt("reshard", foreign / "1-fp32", tmp_path / str(stage), "--stage", stage, "--ranks", 40)
        assert ds_ckpt("diff", foreign / "1-fp32", tmp_path / str(stage), "--optimizer") == 0


@pytest.mark.parametrize(
    ("case", "message"), [("0-fp32", "several parameters fit it"), ("elastic", "settings")]
)
def test_an_optimizer_that_cannot_be_rebuilt_is_refused(foreign, tmp_path, case, message):
    with pytest.raises(UserError, match=message):
        ds_ckpt("reshard", foreign / case, tmp_path / "out", "--stage", 3)
