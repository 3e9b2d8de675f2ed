"""What a run remembers besides its tensors. It is the same on every rank, and is saved as JSON."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ds_train.data.order import ORDER_VERSION
from ds_train.run.bad_samples import BadSamples


@dataclass
class RunState:
    """A run's step, counters and best metrics. `RunState(**values)` reads what `to_json` gave."""

    step: int = 0
    nonfinite_steps: int = 0
    nonfinite_in_a_row: int = 0
    overflow_steps: int = 0
    # Steps that were left out, or in which no loss term had both a count and a weight.
    empty_steps: int = 0
    bad_samples: BadSamples = field(default_factory=BadSamples)
    # The sum and count of each loss term and measure so far in this epoch.
    epoch_totals: dict[str, Any] = field(default_factory=dict)
    epoch_weights: dict[str, float] = field(default_factory=dict)
    loss_scaler: dict[str, float] = field(default_factory=dict)
    # Whether this step's evaluation is still to be done, because the job was stopped.
    owes_evaluation: bool = False
    # The step and value at which each chosen metric was best. Those checkpoints are never pruned.
    best: dict[str, dict[str, Any]] = field(default_factory=dict)
    # For early stopping: the metric's value at its last improvement, and the evaluations since then.
    plateau: dict[str, Any] = field(default_factory=dict)
    # Why the run has ended before its last step, if it has. It then counts as finished.
    stopped_early: str | None = None
    # Further steps whose checkpoints are never pruned.
    kept_steps: list[int] = field(default_factory=list)
    # For a branch: the checkpoint that it started from, and the keys that it changed.
    parent: dict[str, Any] | None = None
    # The step at which a branch last changed the mixture, and how many steps each stream had had by then.
    # Its `batch_changes` have the same for each change of the batch, with the sizes until then.
    mixture_start: dict[str, Any] | None = None
    # The version of the order of samples that the run began with. The first release saved none.
    order_version: int = 0

    def __post_init__(self) -> None:
        if not self.order_version:
            self.order_version = 1 if self.step else ORDER_VERSION
        saved: Any = self.bad_samples
        if not isinstance(saved, BadSamples):
            self.bad_samples = BadSamples.from_json(saved)

    def to_json(self) -> dict[str, Any]:
        """Return a copy in plain values, from which `RunState(**values)` makes the state again."""
        values = asdict(replace(self, bad_samples=BadSamples()))
        return values | {"bad_samples": self.bad_samples.to_json()}

    @property
    def has_counted(self) -> bool:
        """Whether any step so far has had a loss to train on."""
        return self.step > self.empty_steps
