"""Train several recipes in one start of the ranks, which takes longer than the runs themselves."""

import gc
import io
import json
import pickle
import sys
import tempfile
from contextlib import closing, redirect_stderr
from pathlib import Path

import pytest

from data_tools.errors import UserError
from ds_train.checkpoint.saved import SavedModel
from ds_train.recipe import registry
from ds_train.recipe.loading import load_recipe
from ds_train.run.folder import Run
from ds_train.util.messages import show_messages
from ds_train.zero.ds_config import PRESETS
from tests.support import mishaps
from tests.support.exact import assert_same_bits
from tests.support.helpers import curve, rows_of
from tests.support.jobs import check_killed_run_resumes
from tests.support.ranks import on_ranks

TWENTY_STEPS = ["train.steps=20", "train.global_batch=12", "train.micro_batch=4", "run.deterministic=true"]
# Numbers of ranks, with layouts: a DeepSpeed preset, loader workers, and whether to recompute activations.
_ALL_STAGES = ["zero0 2 false", "zero1 0 true", "zero2 2 false", "zero3 2 true"]
LAYOUTS = [
    (2, ["zero3 0 false"]),
    pytest.param(2, [*_ALL_STAGES, "zero2-offload 0 false", "zero3-offload 2 false"], marks=pytest.mark.full),
    pytest.param(1, ["zero3 0 false"], marks=pytest.mark.full),
    pytest.param(3, ["zero2 0 false", "zero3 0 false"], marks=pytest.mark.full),
]


def exact_steps(config):
    """Eight steps are enough to compare two runs. The tests behind --full need all twenty."""
    return TWENTY_STEPS if config.getoption("--full") else [*TWENTY_STEPS[1:], "train.steps=8"]


class TaskRuns:
    """A recipe and its settings, and the folder of the run that others are compared with."""

    def __init__(self, name, settings, folder):
        self.name, self.settings, self.reference = name, settings, folder / "reference"

    def arguments(self, run, *changes):
        return [self.name, *self.settings, f"run.dir={run}", *changes]

    def recipe(self, run, *changes):
        return load_recipe(self.name, self.arguments(run, *changes)[1:])

    def with_reference(self, *others):
        """Train the reference, on one rank at ZeRO-0, and any other recipes after it."""
        train(1, [self.recipe(self.reference, "deepspeed=zero0"), *others])
        return self

    def check(self, run):
        assert_same_run(run, self.reference)


@pytest.mark.full
class Resuming:
    """Tests for each module whose `runs` fixture is a TaskRuns."""

    def test_a_killed_run_resumes_bit_for_bit(self, runs, tmp_path):
        check_killed_run_resumes(runs.arguments(tmp_path, "deepspeed=zero0"), tmp_path, runs.reference)

    def test_a_run_resumes_on_another_layout(self, runs, tmp_path):
        train(2, [runs.recipe(tmp_path, "deepspeed=zero3", "run.stop_after=7")])
        train(3, [runs.recipe(tmp_path, "deepspeed=zero1")])
        runs.check(tmp_path)


def train_all(ranks, plan):
    """`plan` has recipes, and functions for rank 0 to call between them. Returns what rank 0 saw of each run:
    its error, whether it finished, its messages, and how much of the model it held once built."""
    return [report for report in on_each(ranks, _follow, plan) if report]


def on_each(ranks, function, items):
    """Calls `function(item, ranks)` on every rank, and returns rank 0's results."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "plan").write_bytes(pickle.dumps((function, items)))
        on_ranks(ranks, "tests.support.many_runs", folder)
        return pickle.loads((Path(folder) / "results").read_bytes())


def open_trainer(recipe, ranks):
    from ds_train.trainer import Trainer
    from ds_train.training.resume import begin

    gc.freeze()  # DeepSpeed collects garbage many times per start, which is slow with torch loaded.
    run, kind = Run(recipe), registry.engine_type(recipe)
    return closing(Trainer(run, begin(run, kind, ranks), kind, ranks))


def train(ranks, recipes):
    errors = [report["error"] for report in train_all(ranks, recipes)]
    assert errors == [None] * len(recipes), errors


def train_layouts(recipe, folder, ranks, layouts, *changes):
    """Returns each run's folder."""
    keys = ("deepspeed", "data.workers", "train.checkpoint_activations")
    train(
        ranks,
        [
            recipe(folder / one, *changes, *map("=".join, zip(keys, one.split(), strict=True)))
            for one in layouts
        ],
    )
    return [folder / one for one in layouts]


def train_in_16_bits(recipe, folder):
    """With offload. fp16's loss scale starts low, or finding it would take most of the twenty steps."""
    config = json.loads(PRESETS["zero2-offload"].read_text()) | {"fp16": {"initial_scale_power": 1}}
    (folder / "fp16.json").write_text(json.dumps(config))
    layouts = {"bf16": "zero3-offload", "fp16": folder / "fp16.json"}
    train(
        2, [recipe(folder / name, f"precision={name}", f"deepspeed={one}") for name, one in layouts.items()]
    )
    assert all("skipped" not in row for name in layouts for row in rows_of(folder / name))
    return [folder / name for name in layouts]


def assert_same_run(run, reference, tolerance=None):
    """Two exact runs agree to the bit, unless they differ in some way that calls for a `tolerance`."""
    steps = SavedModel.find(reference).header["total_steps"]
    assert [row["step"] for row in rows_of(run)] == list(range(1, steps + 1))
    if tolerance is None and rows_of(run, "fingerprint") and rows_of(reference, "fingerprint"):
        assert_same_bits(run, reference)
    if tolerance is None:
        tolerance = 1e-4
    for key in ("loss", "eval/val/loss"):
        assert curve(run, key) == pytest.approx(curve(reference, key), rel=tolerance, abs=0), (run.name, key)


def _train(recipe, ranks):
    try:
        with open_trainer(recipe, ranks) as trainer:
            built_with = sum(parameter.numel() for parameter in trainer.zero.module.parameters())
            if path := getattr(recipe, "loads_natively", None):
                trainer.zero.model.load_checkpoint(path.parent, path.name)
                trainer.state.step = trainer.zero.model.global_steps
            return {"error": None, "built_with": built_with, "done": trainer.train()}
    except (UserError, OSError) as error:  # The two that the command reports as one message.
        return {"error": str(error)}
    finally:
        mishaps.free_disk()


def _follow(item, ranks):
    if callable(item):
        ranks.on_rank_zero(item)
        return None
    show_messages()
    with redirect_stderr(io.StringIO()) as messages:
        report = _train(item, ranks)
    return report | {"messages": messages.getvalue()}


if __name__ == "__main__":
    from ds_train.distributed.ranks import Ranks

    folder = Path(sys.argv[-1])
    with Ranks.join(deterministic=True) as joined:
        function, items = pickle.loads((folder / "plan").read_bytes())
        results = [function(item, joined) for item in items]
        if joined.is_rank_zero:
            (folder / "results").write_bytes(pickle.dumps(results))
