"""No secret reaches a recipe's copies or a run's files, nor is one carried on from an older run's."""

import json

import pytest
import yaml

from data_tools.errors import UserError
from data_tools.util.files import read_settings
from ds_train.checkpoint import header
from ds_train.recipe.loading import dump_recipe, load_recipe, run_identity
from tests.support.helpers import SMALL, command, curve
from tests.support.protected import files_with_secrets, protected_server, signed, with_password


def test_a_recipe_shows_no_secret_and_keeps_each_for_its_requests():
    urls = ["http://host/a/val?sig=SECRET/1", "http://host/b/val?sig=SECRET2", "http://me:SECRET@host"]
    keys = [f"data.val={json.dumps(urls)}", f"probe.train={urls[0]}", f"log.wandb_project=see {urls[2]}"]
    recipe = load_recipe("touch-align/tiny", keys)
    assert list(recipe.data.val) == ["a-val", "b-val", "host"]
    assert [entry.path.text for entry in recipe.data.val.values()] == urls
    assert "SECRET" not in dump_recipe(recipe) + str(run_identity(recipe)) + repr(recipe.data)


@pytest.mark.parametrize(
    "key", ["run.dir=", "train.steps=", "data.train.a.weight=", "data.val=[", "x", "task="]
)
def test_a_mistake_in_a_recipe_quotes_no_secret(key):
    with pytest.raises(UserError) as caught:
        load_recipe("video-text/tiny", [f"{key}http://me:SECRET@host/a"])
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(("query", "name"), [("sig=SECRET", "val?sig=SECRET"), ("sig=a/SECRET", "SECRET")])
def test_names_that_the_release_made_from_a_signature_are_replaced(tmp_path, query, name):
    url, old, new = f"http://host/val?{query}", tmp_path / "old", tmp_path / "new"
    values = yaml.safe_load(dump_recipe(load_recipe("video-text/tiny")))
    values["data"]["val"] = {name: {"path": url}}
    values["checkpoint"]["keep_lowest"] = [f"eval/{name}/loss"]
    old.mkdir()
    new.mkdir()
    (old / header.RECIPE).write_text(yaml.safe_dump(values))
    state = {"best": {f"{name}/loss": {"step": 2}}}
    header.write_header(old, header.CHECKPOINT_FORMAT, {"state": state, "identity": {"own": url}})

    recipe = load_recipe(old / header.RECIPE)
    assert recipe.data.val["val"].path.text == url and recipe.checkpoint.keep_lowest == ("eval/val/loss",)
    read = header.read_header(old)
    assert read["state"]["best"] == {"val/loss": {"step": 2}} and "SECRET" not in str(read)
    header.copy_description(old, new)
    assert read_settings(new / header.RECIPE)["data"]["val"] == {"val": {"path": "http://host/val?***"}}
    assert not files_with_secrets(new)


@pytest.mark.full
def test_a_run_on_protected_data_leaks_nothing_and_asks_for_the_secret_again(clips, tmp_path):
    run, export = tmp_path / "run", tmp_path / "export"
    with protected_server(clips) as server:
        train_key, val_key = (
            f"data.train={with_password(server, 'train')}",
            f"data.val={signed(server, 'val')}",
        )
        keys = [*SMALL, "train.steps=4", "log.tensorboard=true", "log.wandb=offline", f"run.dir={run}"]
        first = ["train", "video-text/tiny", *keys, train_key, val_key, "run.stop_after=2"]
        again = ["train", run / "recipe.yaml", "run.stop_after=null"]
        jobs = [command("ds-train", *first, check=False), command("ds-train", *again, check=False)]
        assert jobs[1].returncode == 1 and "give the whole URL again" in jobs[1].stderr
        jobs += [
            command("ds-train", *again, train_key, val_key),
            command("ds-ckpt", "export", run, export),
            command("ds-train", "eval", export, val_key),
            command("ds-train", "doctor", *first[1:], check=False),
            command("ds-train", "recipes", *first[1:]),
            command("ds-train", *first, "optim.lr=0.5", check=False),
            command("ds-train", "eval", signed(server, "val"), check=False),
            command("ds-train", "plan", "video-text/tiny", "--gpus", signed(server, "val"), check=False),
            command("ds-ckpt", "info", run, signed(server, "val"), check=False),
        ]
    assert len(curve(run)) == 4 and curve(run, "eval/val/loss") and list(run.rglob("*.wandb"))
    assert not [job.args for job in jobs if "SECRET" in job.stdout + job.stderr]
    assert not files_with_secrets(tmp_path)
