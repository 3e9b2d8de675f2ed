"""ds-ckpt export, on checkpoints of a program that knows nothing of ds-train."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from data_tools.errors import UserError
from tests.support.helpers import BIN, command
from tests.support.other_writers import CASES, as_fp32, assert_same, ds_ckpt, record_of, zero_to_fp32


def exported(checkpoint, tmp_path, *options):
    ds_ckpt("export", checkpoint, tmp_path / "export", *options)
    return load_file(tmp_path / "export" / "model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_every_layout_gives_the_masters_buffers_and_frozen_and_tied_weights(foreign, tmp_path, case):
    saved = record_of(foreign / case)["saved"]
    if case == "no-frozen":
        del saved["frozen.weight"], saved["frozen.bias"]
    assert_same(exported(foreign / case, tmp_path), saved)


@pytest.mark.parametrize(
    "case", [name for name in CASES if CASES[name]["stage"] and name != "bf16-optimizer"]
)
def test_it_has_all_that_zero_to_fp32_gives(foreign, tmp_path, case):
    theirs = zero_to_fp32(foreign / case)
    ours = exported(foreign / case, tmp_path)
    assert_same({name: ours[name] for name in theirs}, theirs)


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("FP16", torch.float16)])
def test_16_bit_exports_round_as_torch_does(foreign, tmp_path, flag, dtype):
    saved = record_of(foreign / "3-fp32")["saved"]
    expected = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in saved.items()
    }
    torch.testing.assert_close(
        exported(foreign / "3-fp32", tmp_path, "--dtype", flag), expected, rtol=0, atol=0
    )


def test_a_value_too_large_for_fp16_is_refused(tmp_path):
    torch.save({"fine": torch.ones(2), "huge": torch.tensor([1e6])}, tmp_path / "weights.pt")
    with pytest.raises(UserError, match="huge has values too large for fp16"):
        exported(tmp_path / "weights.pt", tmp_path, "--dtype", "fp16")
    assert [path.name for path in tmp_path.iterdir()] == ["weights.pt"]


@pytest.mark.parametrize(
    ("out", "options", "file"), [("a.pt", [], "a.pt"), ("a", ["--format", "pt"], "a/model.pt")]
)
def test_a_state_dict_loads_safely_and_keeps_its_ties(foreign, tmp_path, out, options, file):
    ds_ckpt("export", foreign / "3-bf16", tmp_path / out, *options)
    state = torch.load(tmp_path / file, weights_only=True)
    assert_same(state, record_of(foreign / "3-bf16")["saved"])
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()


def test_a_large_export_is_split_with_an_index(foreign, tmp_path):
    ds_ckpt("export", foreign / "2-fp16", tmp_path / "export", "--shard-mb", 0.001)
    index = json.loads((tmp_path / "export" / "model.safetensors.index.json").read_text())
    files = {file: load_file(tmp_path / "export" / file) for file in set(index["weight_map"].values())}
    saved = as_fp32(record_of(foreign / "2-fp16")["saved"])
    assert sorted(files) == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert_same({name: files[file][name] for name, file in index["weight_map"].items()}, saved)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in saved.values())
    assert ds_ckpt("diff", tmp_path / "export", foreign / "2-fp16") == 0


def test_filters_see_the_stored_names_and_prefixes_go_afterwards(foreign, tmp_path):
    options = ["--include", "mixer", "--include", "*_norm", "--exclude", "*.bias", "--strip-prefix", "mixer"]
    saved = record_of(foreign / "2-fp32")["saved"]
    expected = {name: saved[name] for name in ("first_norm.weight", "second_norm.weight")}
    assert_same(
        exported(foreign / "2-fp32", tmp_path, *options), {"weight": saved["mixer.weight"], **expected}
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--include", "mix"], "--include 'mix' matches no tensor"),
        (["--exclude", "*"], "leave no tensor"),
        (["--strip-prefix", "module."], "no tensor's name starts with 'module.'"),
        (
            ["--strip-prefix", "mixer", "--strip-prefix", "widen"],
            "mixer.weight and widen.weight the same name",
        ),
    ],
)
def test_a_filter_that_cannot_be_meant_is_refused(foreign, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        exported(foreign / "2-fp32", tmp_path, *options)


def test_nothing_is_replaced_unasked_and_a_checkpoint_never(foreign, tmp_path):
    source = shutil.copytree(foreign / "2-fp32", tmp_path / "source")
    for out in (tmp_path / "export", tmp_path / "export.pt"):
        ds_ckpt("export", source, out)
        with pytest.raises(UserError, match="already exists"):
            ds_ckpt("export", source, out)
        assert ds_ckpt("export", source, out, "--overwrite") == 0
    for out, message in (
        (source / "global_step3", "is a checkpoint"),
        (source, "holds this command's input"),
    ):
        with pytest.raises(UserError, match=message):
            ds_ckpt("export", source, out, "--overwrite")


def test_the_command_imports_neither_torch_nor_deepspeed(foreign, tmp_path):
    result = command(
        "python", "-X", "importtime", BIN / "ds-ckpt", "export", foreign / "3-bf16", tmp_path / "out"
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "deepspeed"}
