"""Classes are matched by name, bad samples are limited, and using a model leaves the caller's state alone."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ds_train
from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset
from ds_train.checkpoint.saved import SavedModel
from ds_train.commands import results_file
from ds_train.config import Recipe, Section
from ds_train.data import classes
from ds_train.distributed.ranks import Ranks
from ds_train.inference import evaluate_saved, predict_saved
from ds_train.task import Engine, Outcome
from tests.support.datasets import pack
from tests.support.helpers import curve
from tests.support.many_runs import train_all

COLOURS = {"a": (200, 0, 0), "b": (0, 200, 0), "c": (0, 0, 200), "d": (9, 9, 9)}


class Options(Section):
    data: str | None = None


class Colours(Engine):
    """Takes a label for a number, and pictures of an odd width for corrupt ones."""

    predict_options = Options

    def build_model(self):
        return nn.Linear(3, 3)

    def prepare(self, sample, rng, context):
        (picture,) = sample.pictures([0])
        if picture.shape[1] % 2:
            raise BadSample("corrupt")
        return picture[0, 0] / 200 + 0.01 * (np.random.rand() + random.random()), sample.fields["label"]

    def collate(self, examples, rng, context):
        colours, labels = zip(*examples, strict=True)
        return {"colours": torch.tensor(np.stack(colours)).float(), "labels": torch.tensor(labels)}

    def weights(self, context):
        return {"class": 1.0}

    def counts(self, batch):
        return {"class": len(batch["labels"])}

    def losses(self, model, batch):
        logits, labels = model(batch["colours"]), batch["labels"]
        total = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return Outcome({"class": total}, {"accuracy": ((logits.argmax(1) == labels).sum(), len(labels))})

    def predict(self, model, options, open_data, team):
        evaluation = open_data(options.data)
        parts = evaluation.map(lambda batch: batch["labels"].tolist(), range(len(evaluation.dataset)))
        return [{"label": label} for _, labels in parts for label in labels]


RECIPE, ENGINE = Recipe, Colours


def dataset_of(folder, names, corrupt=0):
    """Ten pictures of each class."""
    for name in names:
        (folder / "pictures" / name).mkdir(parents=True)
        for number in range(10):
            picture = Image.new("RGB", (4 + (number < corrupt), 4 + number), COLOURS[name])
            picture.save(folder / "pictures" / name / f"{number}.png")
    return pack("imagefolder", folder / "pictures", out=folder / "data").path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three datasets, each of which numbers its classes differently."""
    root = tmp_path_factory.mktemp("classes")
    first, second, val = (str(dataset_of(root / names, names)) for names in ("ab", "ac", "bc"))
    values = {
        "task": __name__,
        "data": {"train": {"ab": first, "ac": second}, "val": {"val": val}, "workers": 0},
        "train": {"steps": 30, "global_batch": 10, "micro_batch": 10},
        "optim": {"lr": 0.2},
        "run": {"dir": str(root / "run")},
        "log": {"tensorboard": False},
        "eval": {"every": 0},
    }
    (report,) = train_all(1, [Recipe.model_validate(values)])
    assert report["error"] is None
    return root / "run"


def evaluate(run, *keys):
    (metrics,) = evaluate_saved(SavedModel.find(run), keys, Ranks()).values()
    return metrics


def test_classes_are_matched_by_name_in_training_eval_and_predict(run):
    assert curve(run, "eval/val/accuracy") == [1]
    assert evaluate(run)["accuracy"] == 1
    assert sorted(row["label"] for row in ds_train.load(run).predict()) == [1] * 10 + [2] * 10


def test_an_unknown_class_is_refused_unless_the_task_looks_names_up(run, tmp_path):
    path = dataset_of(tmp_path, "cd")
    with pytest.raises(UserError, match="classes that the model is not trained on: 'd'"):
        evaluate(run, f"data.val={path}")

    class ByName(Colours):
        def prepare(self, sample, rng, context):
            colour, label = super().prepare(sample, rng, context)
            return colour, ord(sample.dataset.manifest.attributes["classes"][label])

    engine = ByName(ds_train.load(run).recipe, run / "assets")
    dataset = classes.matched(Dataset(path), ["a", "b", "c"], engine)
    assert all(chr(engine.prepare(one, None, None)[1]) == one.fields["class"] for one in dataset)
    assert {one.fields["label"] for one in dataset} == {2, 3}


def test_two_classes_of_one_name_stay_apart(run):
    manifest = Dataset(run.parent / "ab" / "data").manifest
    manifest.attributes["classes"] = ["crane", "cat", "crane"]
    assert classes.united([manifest, manifest]) == ["crane", "cat", "crane"]


def test_results_say_what_they_cover_and_most_of_it_must_be_good(run, tmp_path):
    metrics = evaluate(run, f"data.val={dataset_of(tmp_path / 'few', 'ab', corrupt=1)}")
    assert (metrics["samples"], metrics["bad_samples"]) == (18, 2)
    most = dataset_of(tmp_path / "most", "ab", corrupt=9)
    with pytest.raises(UserError, match="more than half"):
        evaluate(run, f"data.val={most}")
    with pytest.raises(UserError, match="more than half"):
        ds_train.load(run).predict(data=str(most))
    assert evaluate(run, f"data.val={most}", "data.max_bad_samples=1000")["samples"] == 2


def test_loading_and_predicting_leave_the_callers_generators_alone(run):
    def draws_after(action):
        torch.manual_seed(1), np.random.seed(1), random.seed(1), np.random.randn()
        action()
        return torch.rand(()).item(), np.random.randn(), random.random()

    assert draws_after(lambda: ds_train.load(run).predict()) == draws_after(lambda: None)


def test_a_task_without_predict_says_so_before_its_options_are_checked(run, monkeypatch):
    monkeypatch.delattr(Colours, "predict")
    with pytest.raises(UserError, match=r"^the \S+ task makes no predictions"):
        predict_saved(SavedModel.find(run), ["nonsense=1"], Ranks())


def test_results_never_replace_an_input(run):
    model, data = SavedModel.find(run).path, run.parent / "bc" / "data"
    for out in (model / "ds-train.json", data / "manifest.json", run / "run.json", run / "metrics.jsonl"):
        with pytest.raises(UserError, match="name a"):
            results_file.check_place(out, model, [data])
    for value in (1, 2):
        results_file.check_place(run / "results.json", model, [data])
        results_file.write(run / "results.json", json.dumps({"val": {"loss": value}}))
    assert json.loads((run / "results.json").read_text()) == {"val": {"loss": 2}}
