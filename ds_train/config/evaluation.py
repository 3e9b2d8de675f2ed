"""The `eval` keys."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from ds_train.config.section import Section
from ds_train.util.field_types import (
    Interval,
)


class EarlyStopping(Section):
    """The `eval.early_stopping` keys: when a run ends because a validation metric no longer improves."""

    lowest: str | None = None
    """A metric that should fall, such as `loss`."""
    highest: str | None = None
    """A metric that should rise, such as `val/accuracy`."""
    patience: PositiveInt = 3
    """How many evaluations in a row without an improvement end the run."""
    min_delta: NonNegativeFloat = 0
    """An improvement must beat the last one by more than this."""

    @model_validator(mode="after")
    def _check_one_metric(self) -> Self:
        if self.lowest and self.highest:
            raise ValueError("set only one of eval.early_stopping.lowest and eval.early_stopping.highest")
        return self

    @property
    def metric(self) -> str | None:
        """The metric to watch, or None if the run never stops early."""
        return self.lowest or self.highest


class Eval(Section):
    """The `eval` keys: when and how the validation data is evaluated."""

    every: Interval = "epoch"
    """How often to evaluate. The last step is always evaluated, and 0 means only that one."""
    at_start: bool = False
    """Whether a new run or branch also evaluates before its first step."""
    early_stopping: EarlyStopping = EarlyStopping()
    """When to end the run before its last step."""
    micro_batch: PositiveInt | None = None
    """Samples per forward pass. The default is `train.micro_batch`."""
    gather: bool | None = None
    """Whether a ZeRO-3 model is gathered, by default if it fits. A partitioned one reports only losses."""
    previews: int = Field(default=8, ge=0, le=256)
    """How many validation samples to draw, in tasks that have previews."""
    hang_seconds: PositiveFloat = 3600
    """How long evaluation, start-up or a save may go without progress."""
