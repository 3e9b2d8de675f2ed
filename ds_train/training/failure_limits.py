"""Count what goes wrong in a run, and stop it when there is too much. All ranks decide alike."""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from data_tools.errors import UserError
from ds_train.config import Data, Recipe
from ds_train.run.state import RunState

log = logging.getLogger(__name__)

# So many bad samples are named on the screen, and so many in metrics.jsonl.
_SHOWN = 100
_RECORDED = 10_000
# With fewer samples tried than this, half of them may be bad by chance.
_ENOUGH_TO_JUDGE = 64
# A run that has counted nothing after so many steps never will.
_EMPTY_STEPS = 50
_USUAL_LIMIT = Data().max_bad_samples


class FailureLimits:
    """Counts bad samples and skipped steps in a run's state, and raises UserError when they are too many.

    Args:
        record: Logs one bad sample.
    """

    def __init__(
        self, recipe: Recipe, state: RunState, record: Callable[[dict[str, Any]], None] = lambda sample: None
    ) -> None:
        self.recipe = recipe
        self.state = state
        self.record = record

    def note_bad_samples(self, samples: list[dict[str, Any]]) -> None:
        """Remember and report these samples, unless they are too many. Each counts once, in any epoch."""
        self._check_bad_samples(samples)
        known = self.state.bad_samples
        for sample in self._new(samples):
            known.add(sample["dataset"], sample["row"])
            count = len(known)
            if count <= _RECORDED:
                self.record({key: sample[key] for key in ("shard", "key", "row", "error")})
            if count <= _SHOWN:
                log.warning("left out %(key)s in %(shard)s: %(error)s", sample)
            elif count.bit_count() == 1:
                log.warning("left out %d samples so far; `ds-shard verify --decode` names them all", count)

    def _check_bad_samples(self, samples: list[dict[str, Any]]) -> None:
        """Refuse these samples if they pass the limit, or make most of a dataset bad. Remembers nothing."""
        known = self.state.bad_samples
        new = self._new(samples)
        allowed = max(self.recipe.data.max_bad_samples - len(known), 0)
        if len(new) > allowed:
            raise UserError(
                f"{len(known) + len(new)} samples could not be used, more than data.max_bad_samples allows. "
                f"{_last(new)}"
            )
        added = Counter(sample["dataset"] for sample in new)
        for dataset, sample in {sample["dataset"]: sample for sample in new}.items():
            check_most_are_good(self.recipe, known.count(dataset) + added[dataset], sample["of"], sample)

    def check_step(self, samples: list[dict[str, Any]], datasets: Collection[str], *, is_last: bool) -> None:
        """Before a step, refuse its bad samples if they are too many. So a rerun refuses them too.

        Args:
            datasets: The fingerprints of the training data.
            is_last: Whether the run ends with this step.
        """
        new = self._new(samples)
        if not new:
            return
        self._check_bad_samples(new)
        tried = (self.state.step + 1) * self.recipe.train.global_batch
        if tried >= _ENOUGH_TO_JUDGE or is_last:
            bad = len(new) + sum(self.state.bad_samples.count(dataset) for dataset in datasets)
            check_most_are_good(self.recipe, bad, tried, new[-1])

    def _new(self, samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Leave out repeats, and the samples that are already known to be bad."""
        distinct = {(sample["dataset"], sample["row"]): sample for sample in samples}
        return [sample for place, sample in distinct.items() if not self.state.bad_samples.has(*place)]

    def count_skip(self, cause: str | None) -> None:
        """Count a step that was skipped for this cause, or was not if that is None."""
        if cause == "loss scale overflow":
            self.state.overflow_steps += 1
        elif cause:
            self.state.nonfinite_steps += 1
            self.state.nonfinite_in_a_row += 1
        else:
            self.state.nonfinite_in_a_row = 0

    def stop_if_diverged(self, total_steps: int) -> None:
        """Refuse to go on after too many non-finite steps in a row."""
        if self.state.nonfinite_in_a_row >= min(self.recipe.run.max_nonfinite_steps, total_steps):
            raise UserError(
                f"stopped at step {self.state.step}: {self.state.nonfinite_in_a_row} steps in a row had a "
                "non-finite loss or gradient (run.max_nonfinite_steps). None reached the weights. Check "
                "their samples in metrics.jsonl, or try a lower optim.lr or a wider precision."
            )

    def stop_if_nothing_counts(self, terms: Collection[str], last_step: int) -> None:
        """Refuse a run in which no step so far has had anything to learn from."""
        if not self.state.has_counted and self.state.step >= min(_EMPTY_STEPS, last_step):
            raise UserError(
                f"nothing was counted in {self.state.step} steps, so nothing was learned: each loss term "
                f"({', '.join(terms)}) had a count or a weight of 0. Check that the samples have targets, "
                "and what the task's `counts` and `weights` return"
            )


def check_most_are_good(recipe: Recipe, bad: int, tried: int, last: dict[str, Any]) -> None:
    """Refuse data of which over half is bad, which the usual limit would allow in a small dataset."""
    if 2 * bad > tried and recipe.data.max_bad_samples <= _USUAL_LIMIT:
        raise UserError(
            f"{bad} of {tried} samples could not be used, which is more than half. {_last([last])}\n"
            f"To use the rest all the same, raise data.max_bad_samples above {_USUAL_LIMIT}"
        )


def _last(samples: list[dict[str, Any]]) -> str:
    return "The last is {key} in {shard}: {error}".format_map(samples[-1])
