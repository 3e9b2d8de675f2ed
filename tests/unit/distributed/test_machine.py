"""What a rank makes of its machine: its GPUs, its cores and its file system."""

import os
from pathlib import Path

import pytest
import torch

from data_tools.errors import UserError
from ds_train.distributed import shared_folder, supervisor
from ds_train.distributed.ranks import Ranks
from ds_train.recipe.loading import load_recipe
from ds_train.run.guard import warn_of_few_cores, watched
from ds_train.tracking.data_sheets import data_sheet_flops


@pytest.mark.skipif(torch.cuda.is_available(), reason="this torch can use the GPU")
def test_a_driver_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(supervisor, "_GPU_DRIVERS", ["null"])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=r"torch cannot use it: .*(CUDA|driver)"), Ranks.join():
        pass
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # It would outlast this test.
    with Ranks.join() as ranks:
        assert ranks.device.type == "cpu"


@pytest.mark.parametrize(
    ("own_cores", "nodes_cores", "warns"), [(1, 1, True), (39, 0, True), (40, 0, False), (5, 40, False)]
)
def test_fewer_cores_than_processes_are_warned_of(monkeypatch, caplog, own_cores, nodes_cores, warns):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(own_cores))
    monkeypatch.setenv("LOCAL_SIZE", "8")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(nodes_cores))
    warn_of_few_cores(workers=4)
    assert (f"8 ranks and 32 loader workers on {own_cores} cores" in caplog.text) == warns
    assert bool(caplog.text) == warns


def test_a_folder_that_was_missing_shows_once_the_one_above_is_opened(tmp_path, monkeypatch):
    folder = tmp_path / "run" / ".watch"
    folder.mkdir(parents=True)
    remembered = {folder, folder.parent}
    exists, scandir = Path.exists, os.scandir

    def opening(path):
        remembered.difference_update([one for one in remembered if one.parent == path])
        return scandir(path)

    monkeypatch.setattr(Path, "exists", lambda path: path not in remembered and exists(path))
    monkeypatch.setattr(os, "scandir", opening)
    monkeypatch.setattr(shared_folder, "_VISIBLE_SECONDS", 30)
    shared_folder.wait_until_visible(folder)
    assert not remembered

    monkeypatch.setattr(shared_folder, "_VISIBLE_SECONDS", 0)
    with pytest.raises(UserError, match="every machine mounts"):
        shared_folder.wait_until_visible(tmp_path / "elsewhere")


@pytest.mark.parametrize(
    ("key", "allowed"), [("tf32=true", True), ("tf32=false", False), ("deterministic=true", False)]
)
def test_other_commands_round_convolutions_as_the_run_does(key, allowed):
    with watched(load_recipe("video-text/tiny", [f"run.{key}"]), Ranks()):
        assert torch.backends.cudnn.allow_tf32 == allowed
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("name", "precision", "allows_tf32", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", True, 989),
        ("NVIDIA H100 PCIe", "fp16", True, 756),
        ("NVIDIA H200", "fp32", True, 495),
        ("NVIDIA A100-SXM4-80GB", "fp32", False, 19.5),
        ("NVIDIA A10", "bf16", True, 125),
        ("NVIDIA L40S", "bf16", True, 362),
        ("NVIDIA RTX A4000", "bf16", True, None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", True, None),
    ],
)
def test_a_known_gpus_peak_is_its_data_sheets(name, precision, allows_tf32, tflops):
    assert data_sheet_flops(name, precision, allows_tf32=allows_tf32) == (tflops and tflops * 1e12)
