"""The `init` and `lora` keys, which say where weights come from and which of them train."""

from typing import Annotated

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
)

from ds_train.config.section import Section
from ds_train.util.field_types import (
    LocalPath,
    OneOrMore,
    PathOrUrl,
    Probability,
)


class Init(Section):
    """The `init` keys: the weights that a new run starts from."""

    weights: PathOrUrl | None = None
    """A run, checkpoint or export to start from, with its assets. It may be at a URL."""
    replace: Annotated[tuple[str, ...], OneOrMore] = ()
    """Modules or name patterns that start afresh instead of being loaded, such as a new head."""
    branch: LocalPath | None = None
    """The parent of a branch, which `ds-train branch` sets."""


class Lora(Section):
    """The `lora` keys: low-rank adapters, which train in place of the model's own weights."""

    rank: NonNegativeInt = 0
    """The rank of each adapter. With 0, LoRA is off."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / rank`. The default is twice the rank."""
    dropout: Probability = 0.0
    """The dropout on each adapter's input."""
    targets: Annotated[tuple[str, ...], OneOrMore] = ()
    """The linear layers to adapt, by pattern or by a name such as `q_proj`. By default, all that train."""
    train: Annotated[tuple[str, ...], OneOrMore] = ()
    """Modules or name patterns that still train in full."""

    @property
    def effective_alpha(self) -> float:
        """The value of `alpha`, with its default filled in."""
        return self.alpha or 2 * self.rank
