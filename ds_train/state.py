"""What a run remembers besides its tensors. It is the same on every rank, and is saved as JSON."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunState:
    step: int = 0
    nonfinite_steps: int = 0
    nonfinite_in_a_row: int = 0
    overflow_steps: int = 0
    # "<dataset fingerprint>:<row>" of each sample that has failed to decode.
    bad_samples: list[str] = field(default_factory=list)
    # The sum and count of each loss term and measure so far in this epoch.
    epoch_totals: dict[str, Any] = field(default_factory=dict)
    epoch_weights: dict[str, float] = field(default_factory=dict)
    loss_scaler: dict[str, float] = field(default_factory=dict)
    # Whether this step's evaluation is still to be done, because the job was stopped.
    owes_evaluation: bool = False
    # The step and value at which each chosen metric was best. Those checkpoints are never pruned, nor these.
    best: dict[str, dict[str, Any]] = field(default_factory=dict)
    kept_steps: list[int] = field(default_factory=list)
    # For a branch: the checkpoint that it started from, and the keys that it changed.
    parent: dict[str, Any] | None = None
    # The step at which a branch last changed the mixture, and how many steps each stream had had by then.
    mixture_start: dict[str, Any] | None = None
