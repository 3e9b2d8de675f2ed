"""What a path means."""

import json

import pytest

from data_tools.errors import UserError
from ds_train.checkpoint import header
from ds_train.checkpoint.saved import SavedModel


def ours(folder, kind=header.CHECKPOINT_FORMAT):
    folder.mkdir(parents=True)
    (folder / "recipe.yaml").touch()
    header.write_header(folder, kind, {"step": 1})
    return folder


def theirs(folder):
    folder.mkdir(parents=True)
    (folder / "mp_rank_00_model_states.pt").touch()
    return folder


def test_a_run_means_its_latest_whole_checkpoint(tmp_path):
    for name in ("step-00000009", "step-00000010", ".partial/job/step-00000011", "step-00000012.damaged"):
        ours(tmp_path / "checkpoints" / name)
    (tmp_path / "checkpoints" / "latest").write_text("step-00000009")  # A kill came before its update.
    assert SavedModel.find(tmp_path).path.name == "step-00000010"


@pytest.mark.parametrize("text", [b"epoch 3", b"epoch 3\r\n", b"\xef\xbb\xbfepoch 3\n\n"])
def test_another_programs_folder_means_what_latest_names(tmp_path, text):
    wanted = theirs(tmp_path / "epoch 3")
    theirs(tmp_path / "global_step9")
    (tmp_path / "latest").write_bytes(text)
    for path in (tmp_path, tmp_path / "latest", wanted, wanted / "mp_rank_00_model_states.pt"):
        assert SavedModel.find(path).path == wanted


def test_a_trainers_output_folder_means_its_highest_step(tmp_path):
    for step in (9, 10):
        theirs(tmp_path / f"checkpoint-{step}" / f"global_step{step}")
    assert SavedModel.find(tmp_path).path == tmp_path / "checkpoint-10" / "global_step10"


def test_what_cannot_be_found_is_explained(tmp_path):
    theirs(tmp_path / "final")
    with pytest.raises(UserError, match=r"no `latest` file; name a checkpoint in it, such as .*final"):
        SavedModel.find(tmp_path)
    (tmp_path / "latest").write_text("gone")
    with pytest.raises(UserError, match="names the checkpoint 'gone'"):
        SavedModel.find(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "version 2 is newer"), ({"step": 3}, "checksum")]
)
def test_a_newer_or_altered_header_is_refused(tmp_path, change, message):
    path = ours(tmp_path / "export", header.EXPORT_FORMAT) / header.HEADER
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        SavedModel.find(path.parent)
