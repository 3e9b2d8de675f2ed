"""Count what goes wrong in a run, and stop it when there is too much. All ranks decide alike."""

import logging
from collections.abc import Callable
from typing import Any

from data_tools.errors import UserError
from ds_train.config import Recipe
from ds_train.state import RunState

log = logging.getLogger(__name__)


class Faults:
    def __init__(
        self, recipe: Recipe, state: RunState, record: Callable[[dict[str, Any]], None] = lambda sample: None
    ) -> None:
        self.recipe, self.state, self.record = recipe, state, record

    def note_bad_samples(self, samples: list[dict[str, Any]]) -> None:
        """A sample counts once, however many epochs meet it."""
        known = self.state.bad_samples
        for sample in samples:
            if (name := f"{sample['dataset']}:{sample['row']}") in known:
                continue
            known.append(name)
            self.record({key: sample[key] for key in ("shard", "key", "row", "error")})
            log.warning("left out %(key)s in %(shard)s: %(error)s", sample)
            if len(known) > self.recipe.data.max_bad_samples:
                raise UserError(
                    f"{len(known)} samples could not be used, more than data.max_bad_samples allows. "
                    f"The last is {sample['key']} in {sample['shard']}: {sample['error']}"
                )

    def count_skip(self, cause: str | None) -> None:
        if cause == "loss scale overflow":
            self.state.overflow_steps += 1
        elif cause:
            self.state.nonfinite_steps += 1
            self.state.nonfinite_in_a_row += 1
        else:
            self.state.nonfinite_in_a_row = 0

    def stop_if_diverged(self) -> None:
        if self.state.nonfinite_in_a_row >= self.recipe.run.max_nonfinite_steps:
            raise UserError(
                f"stopped at step {self.state.step}: {self.state.nonfinite_in_a_row} steps in a row had a "
                "non-finite loss or gradient (run.max_nonfinite_steps). None reached the weights. Check "
                "their samples in metrics.jsonl, or try a lower optim.lr or a wider precision."
            )
