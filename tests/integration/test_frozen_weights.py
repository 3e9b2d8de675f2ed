"""Frozen weights and large assets are stored once per run, and every checkpoint is whole all the same."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from data_tools.errors import UserError
from ds_train.checkpoint.export import ExportOptions, export
from ds_train.checkpoint.info import describe
from ds_train.checkpoint.links import LinkSource, link_assets, link_or_copy
from ds_train.checkpoint.reshard import reshard
from ds_train.checkpoint.saved import SavedModel, saved_checkpoints
from ds_train.checkpoint.verify import problems
from ds_train.checkpoint.zero.frozen import is_worth_storing_once
from tests.support.frozen_task import ASSET_BYTES, ROWS, FrozenModel, frozen_recipe
from tests.support.helpers import at_most, curve, flip_byte, tensors
from tests.support.many_runs import train_all
from tests.support.toy import WIDTH

FROZEN = "frozen/part-00000.safetensors"
ASSET = "assets/network.bin"
STAGE_0 = {"deepspeed": "zero0"}


def step(run, number):
    return run / "checkpoints" / f"step-{number:08d}"


def copies(run, name):
    """How many distinct files the run's checkpoints have under this name."""
    return len({(folder / name).stat().st_ino for folder in saved_checkpoints(run / "checkpoints")})


def reshard_to_stage_2(checkpoint, out):
    reshard(SavedModel.find(checkpoint), out, 2, None)


@pytest.fixture(scope="module")
def root(clips, tmp_path_factory):
    root = tmp_path_factory.mktemp("frozen")

    def job(name, **changes):
        return frozen_recipe(clips, root / name, **changes)

    def branch(name, **changes):
        return job(name, init={"branch": str(step(root / "whole", 4))}, **STAGE_0, **changes)

    plan = [
        job("whole", **STAGE_0),
        # One run over three stages, with damage to the asset that its checkpoints share.
        job("moved", deepspeed="zero3", run={"stop_after": 2}),
        partial(flip_byte, step(root / "moved", 2) / ASSET, position=0.5),
        job("moved", deepspeed="zero2", run={"stop_after": 3}),
        job("moved", deepspeed="zero1"),
        job("drifting", drifts_from=3, deepspeed="zero2"),
        branch("pruned", checkpoint={"every": 1, "keep": 1}),
        branch("more-frozen", freezes_head=True),
        job("rounded", init={"branch": str(step(root / "whole", 4))}, deepspeed="zero1", precision="bf16"),
        partial(reshard_to_stage_2, step(root / "moved", 2), root / "resharded"),
        job("native", deepspeed="zero2", loads_natively=str(root / "resharded" / "step-00000002")),
    ]
    reports = train_all(at_most(2), plan)
    assert [report["error"] for report in reports] == [None] * len(reports)
    return root


@pytest.mark.parametrize("name", ["whole", "moved"])
def test_five_checkpoints_take_little_more_than_the_bf16_base(root, name):
    checkpoints = saved_checkpoints(root / name / "checkpoints")
    files = [path.stat() for folder in checkpoints for path in folder.rglob("*") if path.is_file()]
    on_disk = sum({stat.st_ino: stat.st_size for stat in files}.values())
    assert len(checkpoints) == 5
    assert on_disk - ASSET_BYTES < 1.05 * 2 * ROWS * WIDTH
    assert (root / name / ASSET).stat().st_nlink == 1
    assert [problems(SavedModel.find(folder)) for folder in checkpoints] == [[]] * 5


def test_a_resume_on_other_stages_is_the_same_run(root):
    assert curve(root / "moved", "loss") == pytest.approx(curve(root / "whole", "loss"), rel=1e-5)
    moved, whole = tensors(root / "moved"), tensors(root / "whole")
    assert list(moved)[:20] == list(whole)[:20]
    for name in ("table.weight", "tied_table.weight", "frozen.weight", "frozen.bias"):
        assert np.array_equal(moved[name], whole[name])
    assert not list((root / "moved" / "checkpoints").glob("*.damaged"))


def test_a_copied_checkpoint_exports_the_whole_model(root, tmp_path):
    saved = SavedModel.find(shutil.copytree(step(root / "moved", 2), tmp_path / "copy"))
    export(saved, tmp_path / "model.safetensors", ExportOptions())
    exported = load_file(tmp_path / "model.safetensors")
    assert list(saved.weights()) == list(FrozenModel().state_dict())
    assert exported.keys() == saved.weights().keys()
    for name, expected in tensors(step(root / "whole", 2)).items():
        if ":" not in name:
            np.testing.assert_allclose(exported[name], expected, atol=1e-5)
    facts = describe(saved, with_tensors=False)
    assert (facts["version"], facts["tied"]["tied_table.weight"]) == (2, "table.weight")
    assert facts["frozen"].startswith(f"{ROWS * WIDTH + WIDTH * WIDTH + WIDTH:,} values")


def test_a_frozen_weight_that_changes_is_saved_each_time(root):
    weights = [tensors(step(root / "drifting", number))["frozen.weight"] for number in range(1, 6)]
    for found, factor in zip(weights, (1, 1, 1 / 2, 1 / 4, 1 / 8), strict=True):
        assert np.array_equal(found, weights[0] * factor)
    assert copies(root / "drifting", FROZEN) == 2


def test_a_second_run_writes_the_same_frozen_file_with_which_to_repair_the_first(root):
    first, second = (step(root / name, 1) / FROZEN for name in ("whole", "drifting"))
    assert first.read_bytes() == second.read_bytes()


def test_a_branch_links_only_to_the_same_frozen_values(root):
    parent = step(root / "whole", 4)
    assert saved_checkpoints(root / "pruned" / "checkpoints") == [step(root / "pruned", 5)]
    assert (step(root / "pruned", 5) / FROZEN).samefile(parent / FROZEN)
    assert np.array_equal(tensors(root / "more-frozen")["main.weight"], tensors(parent)["main.weight"])
    for name in ("more-frozen", "rounded"):
        assert not (step(root / name, 5) / FROZEN).samefile(parent / FROZEN)
        assert copies(root / name, FROZEN) == 1
    rounded, exact = tensors(root / "rounded")["frozen.weight"], tensors(parent)["frozen.weight"]
    assert 0 < np.abs(rounded - exact).max() < 2**-8


def test_deepspeed_loads_a_resharded_checkpoint_whole(root):
    resharded = SavedModel.find(root / "resharded")
    assert resharded.header["version"] == 1
    assert not (resharded.path / "frozen").exists()
    assert np.array_equal(tensors(resharded.path)["table.weight"], tensors(root / "whole")["table.weight"])
    assert curve(root / "native", "loss") == pytest.approx(curve(root / "whole", "loss")[2:], rel=1e-5)


def test_a_damaged_or_missing_frozen_file_is_named(root, tmp_path):
    copy = shutil.copytree(step(root / "whole", 5), tmp_path / "copy")
    flip_byte(copy / FROZEN, position=0.5)
    assert problems(SavedModel.find(copy)) == [f"{copy / FROZEN}: damaged: it does not match its checksum"]
    with pytest.raises(UserError, match=f"{FROZEN}: damaged"):
        export(SavedModel.find(copy), tmp_path / "export", ExportOptions())
    (copy / FROZEN).unlink()
    with pytest.raises(UserError, match=f"{FROZEN}: missing"):
        SavedModel.find(copy).weights()


def test_a_file_is_copied_where_it_cannot_be_linked(tmp_path):
    link_or_copy(Path("/proc/version"), tmp_path / "deep" / "copy")  # Another file system.
    assert (tmp_path / "deep" / "copy").read_text() == Path("/proc/version").read_text()


def test_a_file_that_was_written_to_or_deleted_is_not_linked_again(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"frozen")
    os.utime(path, (0, 0))
    source = LinkSource.of(tmp_path, {"file": None})
    assert source.is_untouched()
    path.write_bytes(b"edited")
    assert not source.is_untouched()
    path.unlink()
    assert not source.is_untouched()


def test_only_large_assets_that_match_the_runs_are_linked(tmp_path):
    for folder, edited in (("run", b"new text"), ("previous", b"old text")):
        (tmp_path / folder / "assets").mkdir(parents=True)
        for name, content in {"same": b"the same", "edited": edited, "small": b"1"}.items():
            (tmp_path / folder / "assets" / name).write_bytes(content)
    assert list(link_assets(tmp_path / "run", tmp_path / "previous", tmp_path / "new", 2)) == ["assets/same"]
    assert (tmp_path / "new/assets/same").samefile(tmp_path / "previous/assets/same")


def test_a_small_frozen_part_stays_in_deepspeeds_files():
    assert is_worth_storing_once(135_000_000, 460_000)
    assert not is_worth_storing_once(1_000_000, 1_000)
    assert not is_worth_storing_once(10_000_000, 1_000_000_000)
