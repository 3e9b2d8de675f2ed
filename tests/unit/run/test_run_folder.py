"""What a new job does to the files of the jobs before it."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from data_tools.errors import UserError
from ds_train.checkpoint.saved import SavedModel
from ds_train.distributed.ranks import Ranks
from ds_train.recipe.loading import load_recipe
from ds_train.run.folder import Run
from ds_train.run.job_records import task_source
from ds_train.training.resume import begin
from tests.released import task
from tests.support.saved_runs import RELEASED, add_files, checkpoint_of, contents, copy_run, save


@pytest.fixture
def folder(tmp_path):
    return copy_run(tmp_path / "run")


def open_run(folder, *changes):
    data = [f"data.{split}={RELEASED / 'packed' / split}" for split in ("train", "val")]
    return Run(load_recipe(RELEASED / "stage3" / "recipe.yaml", [*data, f"run.dir={folder}", *changes]))


def begin_job(folder, *changes, engine=task.ENGINE):
    return begin(open_run(folder, *changes), engine, Ranks())


def run_json(folder):
    return json.loads((folder / "run.json").read_text())


def test_every_jobs_packages_are_kept(folder):
    released = run_json(folder) | {"packages": {"torch": "1.0"}}
    (folder / "run.json").write_text(json.dumps(released))
    begin_job(folder)
    begin_job(folder)
    first, second, third = run_json(folder)["jobs"]
    assert first["packages"] == {"torch": "1.0"}
    assert second["packages"] == third["packages"] == run_json(folder)["packages"] != first["packages"]
    assert (third["step"], third["run"], run_json(folder)["id"]) == (4, released["id"], released["id"])


def test_a_run_without_a_checkpoint_keeps_its_records_when_it_starts_again(folder):
    shutil.rmtree(folder / "checkpoints")
    add_files(folder, "assets/width.txt", "assets/vocab.txt", "previews/a.png", "tensorboard/events")
    before = contents(folder)
    old_id = json.loads(before.pop("run.json"))["id"]
    begin_job(folder, "optim.lr=0.5")
    assert contents(folder / "earlier" / "job-1") == before
    assert contents(folder / "assets") == {"width.txt": b"7\n"}
    assert run_json(folder)["jobs"][0]["run"] == old_id != run_json(folder)["id"]


def test_a_resume_keeps_a_users_assets_and_the_recipe_that_it_replaces(folder):
    mine = add_files(folder, "assets/NOTES.txt", "assets/width.txt")
    recipe = (folder / "recipe.yaml").read_bytes()
    begin_job(folder)
    begin_job(folder)
    assert contents(folder / "assets") == {"NOTES.txt": mine["assets/NOTES.txt"], "width.txt": b"7\n"}
    kept = {"job-1/recipe.yaml": recipe, "job-1/assets/width.txt": mine["assets/width.txt"]}
    assert contents(folder / "earlier") == kept


def test_a_job_that_cannot_write_its_assets_changes_nothing(folder):
    class Failing(task.ENGINE):
        @classmethod
        def write_assets(cls, recipe, origins, folder):
            (folder / "half.txt").touch()
            raise UserError("no such tokenizer")

    shutil.rmtree(folder / "checkpoints")
    before = contents(folder)
    with pytest.raises(UserError, match="no such tokenizer"):
        begin_job(folder, engine=Failing)
    assert contents(folder) == before


def test_first_weights_come_from_one_checkpoint_of_a_live_run(folder, tmp_path):
    run = open_run(tmp_path / "new", f"init.weights={folder}")
    start = begin(run, task.ENGINE, Ranks())
    save(folder, 5)
    assert SavedModel.find(run.recipe.init.weights).header["step"] == 4
    assert load_recipe(tmp_path / "new" / "recipe.yaml").init.weights == folder
    start.release()
    save(folder, 6)
    assert not checkpoint_of(folder, 4).exists()


def test_a_resume_notes_a_change_to_the_tasks_source(folder, tmp_path, monkeypatch, caplog):
    copy = shutil.copyfile(task.__file__, tmp_path / "task.py")
    monkeypatch.setattr(task, "__file__", str(copy))
    begin_job(folder)
    save(folder, 5)
    begin_job(folder)
    assert "source" not in caplog.text
    copy.write_text(copy.read_text().replace("Dropout(0.1)", "Dropout(0.5)"))
    begin_job(folder)
    assert caplog.text.count("the task's source has changed since step 5: task.py") == 1


def test_a_tasks_source_includes_its_own_imports_and_no_library(tmp_path, monkeypatch):
    (tmp_path / "own_task.py").write_text("import numpy\nimport own_layers\n")
    add_files(tmp_path, "unused.py")
    (tmp_path / "own_layers.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("own_task")
    assert list(task_source("own_task", object)) == ["own_layers.py", "own_task.py"]
    # Beside the project's packages, and above its virtual environment.
    monkeypatch.setattr(sys.modules["own_task"], "__file__", str(Path(__file__).parents[3] / "setup.py"))
    found = task_source("own_task", object)
    assert "setup.py" in found and not any(name.startswith(("ds_train", ".venv")) for name in found)
