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
