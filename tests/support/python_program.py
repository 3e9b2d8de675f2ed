"""A user's script with a task and a hook of its own: python_program.py DATA FOLDER. It runs two jobs."""

import json
import os
import sys
from pathlib import Path

import ds_train
from tests.support.helpers import at_most
from tests.support.toy import ToyEngine
from tests.support.toy_config import ToyRecipe, toy_recipe


class OwnRecipe(ToyRecipe):
    rare_weight: float = 0.25


class OwnEngine(ToyEngine):
    def weights(self, context):
        return {"main": 1.0, "rare": self.recipe.rare_weight}


class Losses:
    def __init__(self):
        self.seen = []

    def after_step(self, event):
        self.seen.append(event.metrics["loss"])


RECIPE, ENGINE = OwnRecipe, OwnEngine

data, folder = map(Path, sys.argv[-2:])
recipe = toy_recipe(data, folder / "run", task="__main__", train={"steps": 4})
losses = Losses()
results = [
    ds_train.train(recipe, "rare_weight=2", {"run.stop_after": step}, ranks=at_most(2), hooks=[losses])
    for step in (2, None)
]
report = {
    "jobs": [[result.step, result.is_finished] for result in results],
    "seen": losses.seen,
    "loss": results[-1].metrics["eval/val/loss"],
}
(folder / f"report-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(report))
