"""Train several recipes in one start of the real launcher, which takes longer than the runs themselves."""

import gc
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from data_tools.errors import UserError
from ds_train import registry
from ds_train.data.loader import training_batches
from ds_train.runtime.ranks import Ranks
from tests.distributed.toy import ToyEngine, ToyRecipe
from tests.support import launch


def train_all(ranks, recipes):
    """Returns what rank 0 saw of each run: its error, and how much of the model it held once built."""
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder) / "plan.json"
        plan.write_text(json.dumps([recipe.model_dump(mode="json") for recipe in recipes]))
        launch(ranks, "tests.distributed.many_runs", plan, timeout=3000)
        return json.loads(plan.with_name("reports.json").read_text())


def _train(values, ranks):
    from ds_train.trainer import Trainer

    gc.freeze()  # DeepSpeed collects garbage many times per start, which is slow with torch loaded.
    task = values["task"]
    types = (
        (ToyRecipe, ToyEngine) if task == "toy" else (registry.recipe_type(task), registry.engine_type(task))
    )
    try:
        with closing(Trainer(types[0].model_validate(values), types[1], ranks)) as trainer:
            report = {"error": None, "built_with": getattr(trainer.engine, "built_with", None)}
            trainer.take_steps(
                training_batches(trainer.engine, trainer.mixture, trainer.remaining_steps(), ranks)
            )
            return report
    except UserError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    plan_file = Path(sys.argv[-1])
    with Ranks.join() as joined:
        reports = [_train(values, joined) for values in json.loads(plan_file.read_text())]
        if joined.is_first:
            plan_file.with_name("reports.json").write_text(json.dumps(reports))
