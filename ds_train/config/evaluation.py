"""The `eval` keys."""

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
)

from ds_train.config.section import Section
from ds_train.util.field_types import (
    Interval,
)


class Eval(Section):
    """The `eval` keys: when and how the validation data is evaluated."""

    every: Interval = "epoch"
    """How often to evaluate. The last step is always evaluated, and 0 means only that one."""
    micro_batch: PositiveInt | None = None
    """Samples per forward pass. The default is `train.micro_batch`."""
    gather: bool | None = None
    """Whether a ZeRO-3 model is gathered, by default if it fits. A partitioned one reports only losses."""
    previews: int = Field(default=8, ge=0, le=256)
    """How many validation samples to draw, in tasks that have previews."""
    hang_seconds: PositiveFloat = 3600
    """How long evaluation, start-up or a save may go without progress."""
