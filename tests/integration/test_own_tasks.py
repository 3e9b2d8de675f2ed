"""Tasks from outside the package: the example, how they are found, and the helper that checks them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel, Dinov2Config, Dinov2Model

import ds_train
from data_tools.errors import UserError
from ds_train import testing
from ds_train.commands.doctor.checkup import examine
from ds_train.commands.plan.layouts import Planner
from ds_train.commands.plan.workload import open_workload
from ds_train.recipe import registry
from ds_train.recipe.loading import load_recipe
from ds_train.run.branch import training_arguments
from ds_train.testing import check_task
from tests.support.helpers import ROOT, command, curve, rows_of, tensors
from tests.support.jobs import recipe_file
from tests.support.many_runs import train
from tests.support.toy_config import toy_recipe

EXAMPLE = ROOT / "examples" / "classify.yaml"
TASK = """
from tests.support.toy import ToyEngine, ToyRecipe as RECIPE
import torch

class ENGINE(ToyEngine):
{}
"""


@pytest.fixture(scope="module")
def keys(data_of, tmp_path_factory):
    """The example, on a small DINOv2 in a folder."""
    folder = tmp_path_factory.mktemp("dinov2")
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_dropout_prob": 0.1}
    Dinov2Model(Dinov2Config(**sizes, image_size=28)).save_pretrained(folder)
    batch = ["train.global_batch=12", "train.micro_batch=4", "optim.lr=1e-3", "log.tensorboard=false"]
    return [f"model={folder}", "size=28", *batch, *data_of("masked-image")]


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    """One step, which is too early in the warm-up to move any weight."""
    folder = tmp_path_factory.mktemp("example") / "run"
    train(1, [load_recipe(EXAMPLE, [*keys, f"run.dir={folder}", "run.stop_after=1"])])
    return folder


def test_the_example_keeps_the_promise(keys, monkeypatch, pytestconfig):
    start_afresh = testing._train

    def start_once(folder, ranks, runs, plainly=None):
        """Only the first of the helper's three starts imports torch anew. The others fork their ranks."""
        if plainly:
            return start_afresh(folder, ranks, runs, plainly)
        return train(ranks, [load_recipe(source, changes) for source, *changes in runs])

    if not pytestconfig.getoption("--full"):
        monkeypatch.setattr(testing, "_train", start_once)
    gaps = check_task(EXAMPLE, *keys, steps=8)
    assert gaps["resumed"] == 0 and max(gaps.values()) < 1e-4


def test_the_example_starts_from_the_pretrained_weights_and_logs_everything(keys, run):
    saved, original = tensors(run), AutoModel.from_pretrained(keys[0].partition("=")[2]).state_dict()
    assert all(np.array_equal(saved[f"dinov2.{name}"], value) for name, value in original.items())
    assert saved["classifier.weight"].shape == (8, 48)
    assert {"accuracy", "flop_utilization", "data_wait_seconds"} < rows_of(run)[0].keys()


def test_the_example_is_planned_and_examined(run):
    recipe = load_recipe(run / "recipe.yaml", ["task=examples.classify", f"run.dir={run.with_name('new')}"])
    with open_workload(recipe) as workload:
        assert Planner(workload, 2, 1e9).plan()["recommended"]["activations"] > 0
        assert workload.demand(4, True).flops > workload.demand(4, False).flops  # Its layers are found.
    assert examine(recipe, 1)


def test_the_example_refuses_data_without_classes(keys, clips):
    recipe = load_recipe(EXAMPLE, [*keys, f"data.train={clips / 'train'}"])
    with pytest.raises(UserError, match="has no classes"), open_workload(recipe):
        pass


def test_a_saved_file_does_not_choose_what_code_runs(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "examples.classify")
    for use in (ds_train.load, lambda path: training_arguments(path, Path("new"), None, [])):
        with pytest.raises(UserError, match=r"If you trust that module, add task=examples\.classify"):
            use(run)
    (run.parent / "child.yaml").write_text(f"extends: {run}/recipe.yaml")
    with pytest.raises(UserError, match="a saved file may not choose"):
        load_recipe(run.parent / "child.yaml")
    assert "examples.classify" not in sys.modules
    assert load_recipe(run / "recipe.yaml", ["task=examples.classify"]).size == 28
    assert ds_train.load(run).model.config.num_labels == 8


@pytest.mark.full
def test_the_example_learns_from_the_real_model(data_of, tmp_path):
    command(
        "ds-train",
        "train",
        EXAMPLE,
        *data_of("masked-image"),
        f"run.dir={tmp_path}",
        "eval.every=0",
        cwd=ROOT,
    )
    assert curve(tmp_path, "eval/val/accuracy")[0] > 0.6
    printed = command("ds-train", "eval", tmp_path, "task=examples.classify", cwd=ROOT).stdout
    assert json.loads(printed)["val"]["loss"] == pytest.approx(curve(tmp_path, "eval/val/loss")[0], rel=1e-3)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    registry._installed_tasks.cache_clear()
    yield tmp_path
    registry._installed_tasks.cache_clear()


def test_an_entry_point_names_a_task(site):
    (site / "lab-1.dist-info").mkdir()
    (site / "lab-1.dist-info" / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (site / "lab-1.dist-info" / "entry_points.txt").write_text(
        "[ds_train.tasks]\nour-toy = tests.support.toy\n"
    )
    recipe = load_recipe("polygon/tiny").model_copy(update={"task": "our-toy"})
    assert registry.engine_type(recipe).__name__ == "ToyEngine" and registry.is_trusted("our-toy")
    with pytest.raises(UserError, match="did you mean 'our-toy'"):
        registry.recipe_type("our_toy")


@pytest.mark.parametrize(
    ("task", "source", "message"),
    [
        ("empty_task", "", "empty_task defines no RECIPE"),
        ("odd_task", "RECIPE = 3", "its RECIPE must be a subclass"),
        ("needy_task", "import absent_package", "needs absent_package, which is not installed"),
        ("lab/task.py", None, "by its import path, such as lab.task"),
        ("absent.task", None, "unknown task 'absent.task'"),
        (
            "half_task",
            "from ds_train.task import Engine as ENGINE, Recipe as RECIPE",
            "must define build_model",
        ),
    ],
)
def test_a_task_that_cannot_be_used_says_why(site, task, source, message):
    if source is not None:
        (site / f"{task}.py").write_text(source)
    with pytest.raises(UserError, match=message):
        registry.recipe_type(task)
        registry.engine_type(load_recipe("polygon/tiny").model_copy(update={"task": task}))


@pytest.mark.full
@pytest.mark.parametrize(
    ("method", "message"),
    [
        (
            "calls = 0\n    def prepare(self, sample, rng, context):\n"
            "        self.calls += 1\n        return sample.row, rng.random(7) + self.calls % 5",
            "after resuming on the same layout, loss at step 3 is",
        ),
        (
            "def losses(self, model, batch):\n        outcome = super().losses(model, batch)\n"
            "        outcome.sums['main'] /= len(batch['rows'])\n        return outcome",
            "the loss term 'main' is a mean",
        ),
        (
            "def build_model(self):\n        model = super().build_model()\n"
            "        if torch._C._len_torch_dispatch_stack():\n"
            "            model.mean += 1\n        return model",
            "mean starts with other values",
        ),
        (
            "def losses(self, model, batch):\n        outcome = super().losses(model, batch)\n"
            "        main, extra = outcome.sums['main'], not hasattr(model, 'module')\n"
            "        outcome.sums['main'] = main + extra * (main - main.detach())\n        return outcome",
            "has another gradient at step 1",
        ),
    ],
)
def test_the_helper_catches_a_task_that_breaks_the_promise(site, clips, method, message):
    (site / "broken_task.py").write_text(TASK.format(f"    {method}"))
    with pytest.raises(AssertionError, match=message):
        check_task(recipe_file(toy_recipe(clips, site / "run")), "task=broken_task", "optim.clip=0", steps=4)
