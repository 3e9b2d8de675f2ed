"""DeepSpeed training for large vision and multimodal models: the same run on any hardware."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_train.config import Recipe
    from ds_train.inference import LoadedModel
    from ds_train.tracking.result import TrainResult


def train(
    recipe: "str | os.PathLike[str] | Recipe",
    *overrides: str | Mapping[str, Any],
    ranks: int | None = None,
    hooks: Sequence[Any] = (),
) -> "TrainResult":
    """Start or resume a run as `ds-train train` does, and wait until the job ends.

    Args:
        recipe: A YAML file, a built-in recipe's name, a `Recipe`, or a run folder to resume.
        overrides: Changes to it, as `"optim.lr=1e-4"` or `{"optim.lr": 1e-4}`.
        ranks: How many ranks to start on this machine. By default there is one for each GPU, or else one.
            Under a launcher, this process is a rank itself.
        hooks: Objects or modules with any of `after_step`, `after_evaluation` and `after_save`.

    Returns:
        Where the run is, whether it is finished, and its latest metrics.

    Raises:
        UserError: The recipe has a mistake, or the job failed.
    """
    from ds_train.commands import from_python

    return from_python.train(recipe, overrides, ranks, hooks)


def load(path: str | os.PathLike[str], device: str = "cpu", precision: str = "fp32") -> "LoadedModel":
    """Open a trained model, with no launcher and no DeepSpeed.

    Args:
        path: An export, a checkpoint, or a run, which means its latest checkpoint.
        device: Where the model goes, such as "cuda".
        precision: "fp32", "bf16" or "fp16".

    Returns:
        An object with the `model`, its `recipe` and `assets`, and the task's `predict`.
    """
    from ds_train.inference import load_saved  # It imports torch, which most commands do without.

    return load_saved(Path(path).expanduser(), device, precision)
