"""The layouts in which foreign_program.py saves, and how to run it."""

import json
from unittest import mock

import torch

from ds_train.commands.ds_ckpt import app
from tests.support.foreign_program import Mood, Notes
from tests.support.ranks import on_ranks

BASIC = {
    f"{stage}-{precision}": {"stage": stage, "precision": precision}
    for stage in range(4)
    for precision in ("fp32", "bf16", "fp16")
}
CASES = BASIC | {
    "bf16-optimizer": {**BASIC["1-bf16"], "config": {"data_types": {"grad_accum_dtype": "fp32"}}},
    "round-robin": {**BASIC["2-fp32"], "zero": {"round_robin_gradients": True}},
    "aligned": {**BASIC["2-bf16"], "zero": {"parameter_alignment": True}},
    "elastic": {**BASIC["2-fp32"], "zero": {"elastic_checkpoint": True}},
    "sub-groups": {**BASIC["3-fp32"], "zero": {"sub_group_size": 20}},
    "offload": {
        **BASIC["3-bf16"],
        "zero": {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
    },
    "named": {**BASIC["0-fp32"], "named": True},
    "sgd": {**BASIC["2-fp32"], "optimizer": "sgd"},
    "no-frozen": {**BASIC["3-fp32"], "save": {"exclude_frozen_parameters": True}},
}
if torch.cuda.is_available():  # DeepSpeed compiles this one, and gives it flat groups at stage 0.
    CASES["fused"] = {**BASIC["0-fp16"], "optimizer": "fused"}


def run_cases(ranks, cases, folder, **options):
    (folder / "plan.json").write_text(json.dumps(cases))
    on_ranks(ranks, "tests.support.foreign_program", folder / "plan.json", **options)
    return folder


def record_of(folder):
    return torch.load(folder / "record.pt")


def zero_to_fp32(folder):
    """Unlike ds-ckpt, DeepSpeed's converter needs the classes in the program's client state."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    with mock.patch.multiple("__main__", create=True, Notes=Notes, Mood=Mood):
        return get_fp32_state_dict_from_zero_checkpoint(folder)


def as_fp32(tensors):
    return {
        name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), as_fp32(theirs), rtol=0, atol=0)


def ds_ckpt(*arguments):
    """The command in this process. Its errors are raised, and its exit status is returned."""
    try:
        app(list(map(str, arguments)), prog_name="ds-ckpt")
    except SystemExit as exit:
        return exit.code
