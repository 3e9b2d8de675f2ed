"""Checkpoints from the transformers Trainer, and from older DeepSpeed releases."""

import os

import pytest
import torch
from safetensors.torch import load_file

from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from tests.support.helpers import ROOT, at_most, command
from tests.support.other_writers import BASIC, assert_same, ds_ckpt, record_of, run_cases, zero_to_fp32
from tests.support.ranks import on_ranks

# The releases, with what each can run on a CPU.
OLDER = {"0.16.9": ("fp32", "bf16", "fp16"), "0.14.5": ("fp32", "bf16")}


# Runs the copy of zero_to_fp32.py that the release put beside its checkpoint. It needs the program's classes.
THEIR_CONVERSION = """
import sys, torch
from tests.support.foreign_program import Mood, Notes
sys.path.insert(0, sys.argv[1])
from zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
for folder in sys.argv[1:]:
    torch.save(get_fp32_state_dict_from_zero_checkpoint(folder), folder + "/theirs.pt")
"""


def assert_exports_match(folder, cases, release):
    partitioned = [folder / name for name, case in cases.items() if case["stage"]]
    # Older copies of the script predate torch's weights_only default.
    environment = {**os.environ, "PYTHONPATH": str(folder / "site"), "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    command("python", "-c", THEIR_CONVERSION, *partitioned, cwd=ROOT, env=environment)
    for checkpoint in (folder / name for name in cases):
        assert ZeroCheckpoint(checkpoint / "global_step3").model["ds_version"] == release
        ds_ckpt("export", checkpoint, checkpoint / "ours.safetensors")
        ours = load_file(checkpoint / "ours.safetensors")
        assert_same(ours, record_of(checkpoint)["saved"])
        if checkpoint in partitioned:
            theirs = torch.load(checkpoint / "theirs.pt")
            theirs["calls"] = theirs["calls"].float()  # Older scripts turn integer buffers into floats.
            assert_same({name: ours[name].float() for name in theirs}, theirs)


def assert_from_pretrained_loads(checkpoint, out, expected):
    from transformers import AutoModelForCausalLM

    ds_ckpt("export", checkpoint, out, "--shard-mb", 0.01)
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert_same(model.state_dict(), expected)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    on_ranks(at_most(2), "tests.support.trainer_program", folder)
    return folder


@pytest.mark.parametrize("stage", [2, 3])
def test_the_trainers_checkpoint_exports_for_from_pretrained(trained, tmp_path, stage):
    checkpoint = trained / str(stage) / "checkpoint-2"
    assert ZeroCheckpoint(checkpoint / "global_step2").stage == stage
    theirs = zero_to_fp32(checkpoint)
    ds_ckpt("export", checkpoint, tmp_path / "whole")
    assert_same(load_file(tmp_path / "whole" / "model.safetensors"), theirs)
    assert_from_pretrained_loads(checkpoint.parent, tmp_path / "split", theirs)


@pytest.mark.full
@pytest.mark.parametrize("release", OLDER)
def test_older_releases(tmp_path, release):
    install = ["install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    command("pip", *install, f"deepspeed=={release}")
    cases = {name: case for name, case in BASIC.items() if case["precision"] in OLDER[release]}
    run_cases(at_most(2), cases, tmp_path, site=tmp_path / "site")
    assert_exports_match(tmp_path, cases, release)
