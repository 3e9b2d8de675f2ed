"""The `checkpoint` keys."""

from typing import Annotated, Self

from pydantic import (
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ds_train.config.section import Section
from ds_train.util.field_types import (
    Interval,
    OneOrMore,
    PathOrUrl,
)


class Checkpoint(Section):
    """The `checkpoint` keys: when to save, what to keep, and where to upload it."""

    every: Interval = 1000
    """How often to save. The last step is always saved, and 0 means only that one."""
    every_minutes: PositiveFloat | None = None
    """Also save when this long has passed since the last save."""
    keep: PositiveInt = 2
    """How many of the latest checkpoints to keep."""
    keep_every: Interval = 0
    """Also save and keep a checkpoint at each multiple of this interval, unless it is 0."""
    keep_lowest: Annotated[tuple[str, ...], OneOrMore] = ()
    """Metrics for which the checkpoint with the lowest value is kept."""
    keep_highest: Annotated[tuple[str, ...], OneOrMore] = ()
    """Metrics for which the checkpoint with the highest value is kept."""
    background: bool = True
    """Whether checkpoints are written while training goes on."""
    upload: PathOrUrl | None = None
    """A URL or folder that gets a copy of each checkpoint. A job on a fresh disk resumes from there."""

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        in_both = set(self.keep_lowest) & set(self.keep_highest)
        if in_both:
            raise ValueError(f"{min(in_both)} is in both checkpoint.keep_lowest and checkpoint.keep_highest")
        return self
