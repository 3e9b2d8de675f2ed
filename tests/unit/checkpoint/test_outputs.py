"""ds-ckpt replaces only what it wrote, and never harms its input."""

import pytest
import yaml

from data_tools.errors import UserError
from ds_train.checkpoint import header
from ds_train.checkpoint.saved import SavedModel
from tests.released.write import SMALL_IMAGES
from tests.support.helpers import flip_byte
from tests.support.other_writers import ds_ckpt
from tests.support.saved_runs import add_files, checkpoint_of, contents, copy_models, copy_run

MINE = ("NOTES.txt", ".git/HEAD", "assets/mine.txt", "mine.safetensors")
IMPORT = ["import", "masked-image/tiny-tokenizer"]


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_models(tmp_path)


def test_overwriting_replaces_the_export_and_keeps_all_else(work):
    ds_ckpt("export", "run", "out", "--shard-mb", 0.001)
    ds_ckpt("export", "run", "fresh", "--dtype", "bf16")
    mine = add_files(work / "out", *MINE)
    (work / "out" / "link").symlink_to(work / "run")
    ds_ckpt("export", "run", "out", "--dtype", "bf16", "--overwrite")
    assert (work / "out" / "link").readlink() == work / "run"
    assert contents(work / "out") == contents(work / "fresh") | mine
    # A second time too: the user's files have not become the export's.
    ds_ckpt(*IMPORT, "published.safetensors", "out", *SMALL_IMAGES, "--overwrite")
    assert mine.items() <= contents(work / "out").items()


def test_a_run_inside_the_export_survives(work):
    before = contents(copy_run(work / "export" / "run"))
    with pytest.raises(UserError, match="holds this command's input"):
        ds_ckpt("export", "export/run", "export", "--overwrite")
    ds_ckpt("export", "run", "export", "--overwrite")
    assert contents(work / "export" / "run") == before
    assert SavedModel.find(work / "export").header["step"] == 4


def test_a_users_file_is_not_replaced_by_a_new_one_of_its_name(work):
    add_files(work / "export", "model.pt")
    before = contents(work)
    with pytest.raises(UserError, match=r"model\.pt"):
        ds_ckpt("export", "run", "export", "--format", "pt", "--overwrite")
    assert contents(work) == before


def test_a_header_cannot_name_files_outside_its_export(work):
    facts = header.read_header(work / "export")
    facts["files"] |= {"../published.safetensors": {}, str(work / "run" / "run.json"): {}}
    header.write_header(work / "export", header.EXPORT_FORMAT, facts)
    ds_ckpt("export", "run", "export", "--overwrite")
    assert (work / "published.safetensors").exists() and (work / "run" / "run.json").exists()


@pytest.mark.parametrize(
    "command",
    [
        "export export export --overwrite",
        "export export link --overwrite",
        "export export export/half",
        "export export export/model.safetensors --overwrite",
        "export export/model.safetensors export --overwrite",
        "export published.safetensors published.safetensors --overwrite",
        "export run export/model.safetensors --overwrite",
        "export run run/assets/export",
        "export run run/checkpoints/step-00000009",
        "export run run/checkpoints/step-00000004/whole.pt",
        "reshard run run/checkpoints/step-00000004/new",
        "import masked-image/tiny-tokenizer export/model.safetensors export --overwrite",
    ],
)
def test_no_output_lands_on_or_inside_an_input(work, command):
    (work / "link").symlink_to("export")
    before = contents(work)
    with pytest.raises(UserError, match=r"name (a|another) (new )?(place|file|folder)"):
        ds_ckpt(*command.split())
    assert contents(work) == before


def test_an_export_may_lie_beside_its_runs_checkpoints():
    assert ds_ckpt("export", "run", "run/export") == ds_ckpt("diff", "run", "run/export") == 0


@pytest.mark.parametrize(
    "command",
    [
        "export export out",
        "diff export run",
        "import masked-image/tiny-tokenizer export/model.safetensors out",
    ],
)
def test_a_damaged_export_is_refused(work, command):
    flip_byte(work / "export" / "model.safetensors", 0.99)
    with pytest.raises(UserError, match=r"model\.safetensors: damaged"):
        ds_ckpt(*command.split())
    assert not (work / "out").exists()


@pytest.mark.parametrize("command", ["export", "reshard"])
def test_a_released_runs_secrets_go_no_further(work, command):
    checkpoint = checkpoint_of(work / "run", 4)
    facts = header.read_header(checkpoint)
    recipe = yaml.safe_load((checkpoint / "recipe.yaml").read_text())
    recipe["data"]["train"]["train"]["path"] = "https://me:SECRET@data.example/train"
    recipe["data"]["val"] = {"val?sig=SECRET": {"path": "https://data.example/val?sig=SECRET"}}
    (checkpoint / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    facts["state"]["best"] = {"val?sig=SECRET/loss": facts["state"]["best"]["val/loss"]}
    (checkpoint / header.HEADER).unlink()
    facts["files"] = header.list_files(checkpoint, {})
    header.write_header(checkpoint, header.CHECKPOINT_FORMAT, facts)
    ds_ckpt(command, "run", "out")
    written = b"".join(contents(work / "out").values())
    assert b"data.example/val" in written and b"SECRET" not in written
    assert ds_ckpt("verify", "out") == 0
