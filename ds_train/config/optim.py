"""The `optim` keys."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from ds_train.config.section import IgnoredKeys, Section
from ds_train.util.field_types import (
    OneOrMore,
    Probability,
    StepsOrShare,
)

OptimizerName = Literal["adamw", "sgd", "muon"]


class Optim(Section):
    """The `optim` keys: the optimizer, its learning rate schedule, and the average of the weights."""

    name: OptimizerName = "adamw"
    """The optimizer. `muon` trains the hidden layers' matrices, and leaves the rest to AdamW."""
    lr: PositiveFloat
    """The peak learning rate."""
    betas: tuple[Probability, Probability] = (0.9, 0.999)
    """The decay rates of AdamW's two moments."""
    eps: PositiveFloat = 1e-8
    """The term that AdamW adds to its denominator."""
    momentum: Probability | None = None
    """The momentum of SGD, by default 0.9, or of Muon, by default 0.95."""
    no_muon: Annotated[tuple[str, ...], OneOrMore] = ()
    """Name patterns for further matrices that Muon leaves to AdamW."""
    ema: Probability = 0.0
    """The decay rate of an exponential moving average of the weights, such as 0.999. With 0, none is kept."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay. It is decoupled, except that SGD adds it to the gradient."""
    no_decay: Annotated[tuple[str, ...], OneOrMore] = ()
    """Name patterns, such as `*.bias`, for parameters that get no weight decay."""
    final_weight_decay: NonNegativeFloat | None = None
    """If set, the weight decay moves to this value along a cosine."""
    clip: NonNegativeFloat = 0.0
    """The largest gradient norm. With 0, gradients are not clipped."""
    schedule: Literal["linear", "cosine", "step", "constant"] = "linear"
    """How the learning rate decays after warm-up."""
    warmup: StepsOrShare = 0
    """The length of the linear warm-up: a share of the run if below 1, and otherwise steps."""
    warmup_ratio: Probability = 0.0
    """The share of the peak rate at which warm-up starts."""
    hold: Probability = 0.0
    """For `linear` and `cosine`: the share of the steps after warm-up that stay at the peak rate."""
    final_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """For `linear` and `cosine`: the last step's share of the peak rate. By default they decay to 0."""
    cooldown: StepsOrShare = 0
    """The length of a final linear fall to 0, on top of the schedule: a share of the run, or steps."""
    min_lr: NonNegativeFloat = 0.0
    """A floor under the whole schedule."""
    milestones: Annotated[tuple[Annotated[StepsOrShare, Field(gt=0)], ...], OneOrMore] = ()
    """For `step`: where the rate is multiplied by `gamma`, as shares of the run or steps."""
    gamma: PositiveFloat = 0.1
    """For `step`: the factor at each milestone."""

    @model_validator(mode="after")
    def _check_milestones(self) -> Self:
        if self.schedule == "step" and not self.milestones:
            raise ValueError("optim.schedule=step needs optim.milestones")
        return self

    @property
    def effective_momentum(self) -> float:
        """`momentum`, or else the usual one for this optimizer."""
        usual = 0.95 if self.name == "muon" else 0.9
        return usual if self.momentum is None else self.momentum

    def ignored_keys(self) -> Iterator[IgnoredKeys]:
        """Yield the keys of this section that its other keys switch off."""
        if self.name == "adamw":
            yield IgnoredKeys(("optim.momentum",), "optim.name", "optim.name=sgd or muon")
        if self.name == "sgd":
            yield IgnoredKeys(("optim.betas", "optim.eps"), "optim.name", "optim.name=adamw or muon")
        if self.name != "muon":
            yield IgnoredKeys(("optim.no_muon",), "optim.name", "optim.name=muon")
        if self.schedule in ("constant", "step"):
            yield IgnoredKeys(
                ("optim.hold", "optim.final_ratio"), "optim.schedule", "optim.schedule=linear or cosine"
            )
        if self.schedule != "step":
            yield IgnoredKeys(("optim.milestones", "optim.gamma"), "optim.schedule", "optim.schedule=step")
        if not self.warmup:
            yield IgnoredKeys(("optim.warmup_ratio",), "optim.warmup", "optim.warmup above 0")
        if not (self.weight_decay or self.final_weight_decay):
            yield IgnoredKeys(("optim.no_decay",), "optim.weight_decay", "optim.weight_decay above 0")
