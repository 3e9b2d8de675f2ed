import json
import os
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from data_tools.errors import UserError
from ds_train.checkpoint.export import export
from ds_train.checkpoint.folder import SavedModel
from ds_train.checkpoint.tensor_files import open_tensors

SAVERS = {
    "weights.pt": torch.save,
    "old-format.pt": partial(torch.save, _use_new_zipfile_serialization=False),
    "weights.safetensors": save_file,
}


@pytest.mark.parametrize("name", SAVERS)
def test_tensors_read_as_torch_wrote_them(tmp_path, name):
    base = torch.randn(6, 4)
    tensors = {
        str(dtype): (base * 9).to(dtype)
        for dtype in (torch.float32, torch.half, torch.bfloat16, torch.long, torch.bool)
    }
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    if name.endswith(".pt"):
        tensors |= {"view": base.T[1:, ::2], "parameter": torch.nn.Parameter(base)}
    SAVERS[name](tensors, tmp_path / name)
    stored = open_tensors(tmp_path / name)
    assert stored.keys() == tensors.keys()
    for key, tensor in tensors.items():
        expected = (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
        np.testing.assert_array_equal(stored[key].whole(), expected, strict=True)
        np.testing.assert_array_equal(stored[key].read(2, 5), expected.ravel()[2:5])


def test_a_weights_file_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"meta": Payload(), "state_dict": {"weight": torch.ones(2)}}, tmp_path / "weights.pth")
    assert open_tensors(tmp_path / "weights.pth")["weight"].whole().tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("size", [0, 2000])
def test_a_cut_file_is_named(tmp_path, name, size):
    SAVERS[name]({"weight": torch.ones(999)}, tmp_path / name)
    os.truncate(tmp_path / name, size)
    with pytest.raises(UserError, match=f"{name}: damaged"):
        open_tensors(tmp_path / name)


def saved(folder, kind="checkpoint", version=1):
    folder.mkdir(parents=True)
    (folder / "ds-train.json").write_text(json.dumps({"format": f"ds-train {kind}", "version": version}))
    return folder


def test_a_run_means_its_latest_whole_checkpoint(tmp_path):
    for name in ("step-00000009", "step-00000010", ".partial/step-00000011"):
        saved(tmp_path / "checkpoints" / name)
    assert SavedModel.find(tmp_path).path.name == "step-00000010"


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(UserError, match="version 2 is newer"):
        SavedModel.find(saved(tmp_path / "export", "export", 2))


def test_an_export_never_replaces_a_checkpoint(tmp_path):
    checkpoint = saved(tmp_path / "step-00000001")
    with pytest.raises(UserError, match="is a checkpoint"):
        export(SavedModel.find(checkpoint), checkpoint, overwrite=True)
