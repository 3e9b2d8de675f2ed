"""The toy task's recipe."""

from pathlib import Path
from typing import Annotated, ClassVar

from ds_train.config import OneOrMore, Recipe


class ToyRecipe(Recipe):
    # Rows that give an infinite loss with a finite gradient, the reverse, or no sample at all.
    infinite_loss: tuple[int, ...] = ()
    nan_gradient: tuple[int, ...] = ()
    undecodable: tuple[int, ...] = ()
    # If set, the only loss is a weight times 4096 for this row and times 1 for the others.
    heavy_row: int | None = None
    # What happens to the job, each as "KIND STEP RANK". Step 0 is any evaluation. See mishaps.py.
    mishaps: Annotated[tuple[str, ...], OneOrMore] = ()
    step_seconds: float = 0.0
    sample_seconds: float = 0.0
    # Unused values, which make a save take long enough to be hit.
    ballast: int = 0
    # A checkpoint that many_runs.py opens with DeepSpeed's load_checkpoint.
    loads_natively: Path | None = None

    free_keys: ClassVar = (*Recipe.free_keys, "mishaps", "step_seconds")


def toy_recipe(clips, folder, **changes):
    values = {
        "task": "tests.support.toy",
        "data": {"train": str(clips / "train"), "val": str(clips / "val"), "workers": 0},
        "train": {
            "steps": 20,
            "global_batch": 12,
            "micro_batch": 4,
        },  # Three micro-batches: two ranks need a filler.
        "optim": {"lr": 0.02, "weight_decay": 0.1, "clip": 1.0, "warmup": 2, "min_lr": 1e-3},
        "run": {"dir": str(folder)},
        "log": {"tensorboard": False},
        "eval": {"every": 10},
    }
    for key, value in changes.items():
        values[key] = {**values.get(key, {}), **value} if isinstance(value, dict) else value
    return ToyRecipe.model_validate(values)


RECIPE = ToyRecipe
