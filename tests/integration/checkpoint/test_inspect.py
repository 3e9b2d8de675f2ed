"""ds-ckpt info, verify and diff, and the layouts that every command refuses."""

import json
import os
import shutil

import pytest
import torch

from data_tools.errors import UserError
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from tests.support.helpers import at_most, flip_byte, need_ranks
from tests.support.other_writers import CASES, ds_ckpt, record_of
from tests.support.ranks import on_ranks

RANK_1 = "zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.fixture
def copy_of(foreign, tmp_path):
    return lambda case: shutil.copytree(foreign / case / "global_step3", tmp_path / case)


def printed(capsys, *arguments):
    capsys.readouterr()
    status = ds_ckpt(*arguments, "--json")
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("case", CASES)
def test_info_gives_the_layout_and_verify_passes(foreign, capsys, case):
    _, facts = printed(capsys, "info", foreign / case, "--tensors")
    layout = {key: facts[key] for key in ("stage", "precision", "ranks", "step")}
    assert layout == {
        "stage": CASES[case]["stage"],
        "precision": CASES[case]["precision"],
        "ranks": at_most(2),
        "step": 3,
    }
    assert facts["tied"]["head.weight"] == "embed.weight"
    assert facts["shapes"]["widen.weight"] == "float32 [7, 5]"
    assert ds_ckpt("info", foreign / case) == ds_ckpt("verify", foreign / case) == 0


def test_verify_names_every_missing_and_damaged_file(copy_of):
    need_ranks(2)
    folder = copy_of("3-fp32")
    moment = ZeroCheckpoint(folder).shard["optimizer_state_dict"]["state"][0]["exp_avg"].whole().tobytes()
    flip_byte(folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt", moment)
    os.truncate(folder / "zero_pp_rank_0_mp_rank_00_model_states.pt", 900)
    (folder / RANK_1).unlink()
    with pytest.raises(UserError) as raised:
        ds_ckpt("verify", folder)
    lines = [
        line.removeprefix("error: ").removeprefix(f"{folder}/") for line in str(raised.value).splitlines()
    ]
    assert [line.split(",")[0].split(": ")[:2] for line in lines] == [
        ["zero_pp_rank_0_mp_rank_00_model_states.pt", "damaged"],
        ["zero_pp_rank_0_mp_rank_00_optim_states.pt", "damaged"],
        [RANK_1, "missing"],
    ]


@pytest.mark.parametrize("command", ["export", "reshard"])
def test_damaged_weights_are_never_converted(copy_of, tmp_path, command):
    folder = copy_of("2-fp32")
    masters = ZeroCheckpoint(folder).shard["single_partition_of_fp32_groups"][0].whole().tobytes()
    flip_byte(folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt", masters)
    with pytest.raises(UserError, match=r"rank_0_mp_rank_00_optim_states\.pt: damaged"):
        ds_ckpt(command, folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_rank_file_from_another_save_is_refused(copy_of):
    need_ranks(2)
    folder = copy_of("2-fp32")
    shard = torch.load(folder / RANK_1, weights_only=False)
    shard["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] += 5
    torch.save(shard, folder / RANK_1)
    with pytest.raises(UserError, match=f"{RANK_1} is at step 8"):
        ds_ckpt("verify", folder)


@pytest.fixture(scope="module")
def parallel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    on_ranks(2, "tests.support.parallel_program", folder)
    return folder


@pytest.mark.parametrize("kind", ["pipeline", "expert", "tensor"])
def test_other_kinds_of_parallelism_are_named_and_refused(parallel, tmp_path, kind):

    def assert_refused():
        for command, *out in (
            ["info"],
            ["verify"],
            ["export", tmp_path / "out"],
            ["reshard", tmp_path / "out"],
        ):
            with pytest.raises(UserError, match=f"cannot convert this {kind} parallel checkpoint"):
                ds_ckpt(command, parallel / kind, *out)

    assert_refused()
    # Rank 0's file alone would pass for a whole model.
    for path in (parallel / kind / "global_step0").iterdir():
        if path.name != "mp_rank_00_model_states.pt":
            path.unlink()
    assert_refused()


def test_diff_compares_weights_and_optimizers_across_layouts(foreign, capsys):
    for case in ("named", "1-fp32", "round-robin", "aligned", "elastic", "sub-groups"):
        other = "2-bf16" if case == "aligned" else "3-fp32"
        status, result = printed(
            capsys, "diff", foreign / case, foreign / other, "--optimizer", "--tolerance", 1e-5
        )
        assert (status, result) == (0, {"compared": 17 + 10 * 3, "differing": []}), case


def test_diff_says_how_each_tensor_differs(foreign, tmp_path, capsys):
    state = record_of(foreign / "3-fp32")["saved"]
    gain = state["gain"].item()
    state |= {
        "gain": state["gain"] + 0.5,
        "offset": torch.ones(3),
        "new": torch.ones(1),
        "calls": state["calls"] + 1,
    }
    state["widen.bias"][0] = torch.nan
    del state["head.weight"]
    torch.save(state, tmp_path / "changed.pt")
    status, result = printed(capsys, "diff", foreign / "3-fp32", tmp_path / "changed.pt")
    found = {one["name"]: one["mismatch"] or (one["largest"], one["relative"]) for one in result["differing"]}
    assert status == 1
    assert found == {
        "gain": pytest.approx((0.5, 0.5 / gain)),
        "calls": pytest.approx((1, 2**-40)),
        "offset": "shapes [7] and [3]",
        "widen.bias": "differs in values that are not finite",
        "head.weight": "only in the first",
        "new": "only in the second",
    }
    assert ds_ckpt("diff", tmp_path / "changed.pt", tmp_path / "changed.pt") == 0
