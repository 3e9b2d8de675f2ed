import os
import shutil
from importlib import metadata
from types import SimpleNamespace

import pytest

from ds_train.commands.doctor import machine
from ds_train.commands.doctor.checkup import examine
from ds_train.recipe.loading import load_recipe
from tests.support.helpers import SMALL, dataset_of, record


@pytest.fixture
def doctor(clips, tmp_path, capsys):
    """Returns the failures, each with its remedy."""

    def failures(*changes):
        keys = [*SMALL, f"data.train={clips / 'train'}", f"run.dir={tmp_path / 'new' / 'run'}", *changes]
        is_well = examine(load_recipe("video-text/tiny", keys), 1)
        entries = capsys.readouterr().out.replace("\n" + " " * 23, " ").splitlines()
        failed = [entry for entry in entries if entry.startswith("FAILED")]
        assert is_well == (not failed) and all("Remedy: " in entry for entry in failed)
        assert not (tmp_path / "new").exists()
        return " ".join(" ".join(failed).split())

    return failures


def test_a_sound_recipe_passes_and_nothing_is_written(doctor):
    assert doctor() == ""


def test_missing_cut_and_unsuitable_data_fail(doctor, clips, tiles, tmp_path):
    assert "FAILED data" in doctor(f"data.val={tmp_path / 'absent'}")
    shard = sorted(shutil.copytree(clips / "train", tmp_path / "cut").glob("*.tar"))[-1]
    os.truncate(shard, 100)
    assert f"{shard}: has 100 bytes" in doctor(f"data.train={shard.parent}")
    assert "no sample has a caption" in doctor(f"data.val={tiles / 'val'}")
    assert "do not fill one global batch" in doctor("train.global_batch=800")


def test_samples_that_cannot_be_used_fail(doctor, tmp_path):
    dataset_of(tmp_path / "few", [record(at, caption="a cat" * (at < 4)) for at in range(16)])
    assert "are unusable" in doctor(f"data.train={tmp_path / 'few'}")


def test_missing_weights_fail(doctor, tmp_path):
    assert f"FAILED weights {tmp_path}/swin.pth: no such file" in doctor(
        f"model.video.weights={tmp_path}/swin.pth"
    )


def test_too_little_disk_fails_and_too_little_shared_memory_warns(doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    assert "checkpoints need" in doctor()
    assert [one.level for one in machine.check_shared_memory()] == ["warning"]


def test_a_file_in_place_of_the_run_folder_fails(doctor, tmp_path):
    (tmp_path / "file").touch()
    assert "is not a folder that can be written to" in doctor(f"run.dir={tmp_path / 'file' / 'run'}")


def test_old_packages_few_files_and_no_compiler_fail(doctor, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.16.0" if name == "deepspeed" else version(name))
    monkeypatch.setattr(machine, "resource", SimpleNamespace(RLIMIT_NOFILE=0, getrlimit=lambda _: (256, 256)))
    monkeypatch.setenv("CXX", "absent++")
    found = doctor("train.compile=true")
    assert "deepspeed is 0.16.0 Remedy: pip install 'deepspeed" in found
    assert "the limit is 256" in found and "train.compile needs absent++" in found
    assert "absent++" not in doctor("deepspeed=zero3-offload")


def test_a_gpu_that_torch_cannot_use_fails(doctor, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("ds_train.distributed.supervisor.has_gpu_driver", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "there is a driver, but torch sees no GPU" in doctor()


def test_a_stale_compile_lock_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "lock").touch()
    assert [one.level for one in machine.check_compiler(None)] == ["ok"]
    os.utime(tmp_path / "lock", (0, 0))
    assert f"{tmp_path / 'lock'} is stale" in list(machine.check_compiler(None))[-1].text
