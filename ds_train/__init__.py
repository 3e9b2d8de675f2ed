"""DeepSpeed training for large vision and multimodal models: the same run on any hardware."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ds_train.inference import LoadedModel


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
