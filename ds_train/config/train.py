"""The `train` keys."""

import math
from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import (
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ds_train.config.section import Section
from ds_train.util.field_types import (
    OneOrMore,
    StepRange,
    step_range,
)


class Train(Section):
    """The `train` keys: the length of a run and the sizes of its batches."""

    steps: PositiveInt | None = None
    """The length in optimizer steps. Set either this or `epochs`."""
    epochs: PositiveFloat | None = None
    """The length in epochs, which may be fractional."""
    global_batch: PositiveInt
    """Samples per optimizer step, over all ranks."""
    micro_batch: PositiveInt
    """Samples per forward pass. Gradient accumulation is derived from the two sizes."""
    checkpoint_activations: bool = False
    """Whether each block is recomputed in the backward pass, to save memory."""
    compile: bool | Literal["gpu"] = False
    """Whether each block is compiled with `torch.compile`. With `gpu`, it is only on a GPU."""
    skip: Annotated[tuple[StepRange, ...], OneOrMore] = ()
    """Steps to leave out, such as `2001-2050`."""
    freeze: Annotated[tuple[str, ...], OneOrMore] = ()
    """Modules or name patterns that do not train, such as `*.vision_tower`."""

    @model_validator(mode="after")
    def _check_length_and_batches(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set exactly one of train.steps and train.epochs")
        if self.global_batch % self.micro_batch:
            raise ValueError(
                f"train.global_batch ({self.global_batch}) must be a multiple of "
                f"train.micro_batch ({self.micro_batch})"
            )
        return self

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in a step, over all ranks."""
        return self.global_batch // self.micro_batch

    def accumulation(self, world: int) -> int:
        """Return how many micro-batches each of `world` ranks runs in a step."""
        return math.ceil(self.micro_batches / world)

    def filler_share(self, world: int) -> float:
        """Return the share of passes that only keep ranks in step, when the work does not divide evenly."""
        return 1 - self.micro_batches / (self.accumulation(world) * world)

    def skips(self, step: int) -> bool:
        """Return whether `train.skip` leaves out this step."""
        return any(step in step_range(text) for text in self.skip)

    def total_steps(self, steps_per_epoch: int) -> int:
        """Return the length of the run in steps."""
        return self.steps or math.ceil(Fraction(str(self.epochs)) * steps_per_epoch)
