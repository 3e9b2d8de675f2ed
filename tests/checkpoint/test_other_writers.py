"""Checkpoints from the transformers Trainer, and from older DeepSpeed releases."""

import os

import pytest
import torch
from safetensors.torch import load_file

from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from tests.checkpoint.foreign import BASIC, assert_same, ds_ckpt, record_of, run_cases, zero_to_fp32
from tests.ranks import on_ranks
from tests.support import at_most, command

# The releases, with what each can run on a CPU.
OLDER = {"0.16.9": ("fp32", "bf16", "fp16"), "0.14.5": ("fp32", "bf16")}


def assert_exports_like_the_script_beside_it(checkpoint, out, environment):
    ds_ckpt("export", checkpoint, out / "ours")
    script = "import sys, torch; from zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read; "
    script += "torch.save(read('.'), sys.argv[1])"
    # Older copies of the script predate torch's weights_only default.
    environment = {**environment, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    command("python", "-c", script, out / "theirs.pt", cwd=checkpoint, env=environment)
    ours, theirs = load_file(out / "ours" / "model.safetensors"), torch.load(out / "theirs.pt")
    assert_same({name: ours[name] for name in theirs}, theirs)


def assert_from_pretrained_loads(checkpoint, out, expected):
    from transformers import AutoModelForCausalLM

    ds_ckpt("export", checkpoint, out, "--shard-mb", 0.01)
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert_same(model.state_dict(), expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_trainers_checkpoint_exports_for_from_pretrained(tmp_path, stage):
    on_ranks(at_most(2), "tests.checkpoint.trainer_program", tmp_path, stage)
    checkpoint = tmp_path / str(stage) / "checkpoint-2"
    theirs = zero_to_fp32(checkpoint)
    ds_ckpt("export", checkpoint, tmp_path / "whole")
    assert_same(load_file(tmp_path / "whole" / "model.safetensors"), theirs)
    assert_from_pretrained_loads(checkpoint.parent, tmp_path / "split", theirs)


@pytest.mark.full
@pytest.mark.parametrize("release", OLDER)
def test_older_releases(tmp_path, release):
    install = ["install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    command("pip", *install, f"deepspeed=={release}")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    cases = {name: case for name, case in BASIC.items() if case["precision"] in OLDER[release]}
    run_cases(at_most(2), cases, tmp_path, env=environment)
    for name, case in cases.items():
        folder = tmp_path / name
        if case["stage"] and case["precision"] == "bf16":
            assert_exports_like_the_script_beside_it(folder, folder, environment)
        ds_ckpt("export", folder, folder / "all.safetensors")
        assert_same(load_file(folder / "all.safetensors"), record_of(folder)["saved"])
        assert ZeroCheckpoint(folder / "global_step3").model["ds_version"] == release
