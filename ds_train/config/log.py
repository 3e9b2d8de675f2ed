"""The `log` keys."""

from typing import Literal

from pydantic import (
    PositiveFloat,
)

from ds_train.config.section import Section
from ds_train.util.field_types import (
    Interval,
    StepRange,
)


class Log(Section):
    """The `log` keys: where a run reports, besides `metrics.jsonl`."""

    every: Interval = 1
    """How often to log the training metrics."""
    tensorboard: bool = True
    """Whether to write TensorBoard's event files."""
    wandb: Literal["disabled", "offline", "online"] = "disabled"
    """The mode of Weights & Biases."""
    wandb_project: str = "ds-train"
    """The Weights & Biases project."""
    profile: StepRange | None = None
    """Steps to trace with torch's profiler, such as `100-102`."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak rate, for `flop_utilization`. By default it is measured."""
