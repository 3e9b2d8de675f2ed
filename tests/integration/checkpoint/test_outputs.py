"""ds-ckpt replaces only what it wrote, never harms its input, and may be killed at any moment."""

import shutil

import pytest
import yaml

from data_tools.errors import UserError
from ds_train.checkpoint import header
from ds_train.checkpoint.saved import SavedModel
from tests.released.write import SMALL_IMAGES
from tests.support.helpers import flip_byte
from tests.support.kills import plan_kills, run_killed
from tests.support.other_writers import ds_ckpt
from tests.support.saved_runs import RELEASED, add_files, checkpoint_of, contents, copy_run

MINE = ("NOTES.txt", ".git/HEAD", "assets/mine.txt", "mine.safetensors")
IMPORT = ["import", "masked-image/tiny-tokenizer"]


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """The current folder, with a run, its export, and a file that `ds-ckpt import` takes."""
    monkeypatch.chdir(tmp_path)
    copy_run(tmp_path / "run")
    shutil.copytree(RELEASED / "export", tmp_path / "export")
    shutil.copyfile(RELEASED / "tokenizer" / "model.safetensors", tmp_path / "published.safetensors")
    return tmp_path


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


KILLED = {
    "export": ["export", "run", "out", "--shard-mb", 0.001, "--overwrite"],
    "export over": ["export", "run", "export", "--shard-mb", 0.001, "--overwrite"],
    "export a file": ["export", "run", "published.safetensors", "--overwrite"],
    "reshard": ["reshard", "run", "out", "--stage", 2, "--ranks", 3],
    "import over": [*IMPORT, "published.safetensors", "export", *SMALL_IMAGES, "--overwrite"],
}


@pytest.mark.parametrize("count", [4, pytest.param(70, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", KILLED)
def test_a_kill_leaves_the_old_output_or_the_new_and_the_command_then_finishes(work, name, count):
    add_files(work / "export", *MINE)
    before = contents(work)

    def command():
        assert ds_ckpt(*KILLED[name]) == 0

    def reset():
        for path in work.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for file, data in before.items():
            (work / file).parent.mkdir(parents=True, exist_ok=True)
            (work / file).write_bytes(data)

    command()
    after = contents(work)
    assert after != before
    killed = 0
    for kill in plan_kills(command, reset, count, seed=0):
        reset()
        killed += run_killed(command, kill).was_killed
        visible = {file: data for file, data in contents(work).items() if not file.startswith(".")}
        assert visible in (before, after), kill
        if visible == before or "--overwrite" in KILLED[name]:
            command()
        else:
            with pytest.raises(UserError, match="already exists"):
                command()
        assert contents(work) == after, kill
        assert not list(work.glob(".*")), kill
    assert killed >= count * 3 // 4
