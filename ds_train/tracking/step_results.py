"""What an optimizer step reports, and the means that are logged from it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ds_train.zero.engine import Update


@dataclass
class Merged:
    """A step's figures, merged over all ranks."""

    # The sum and count of each loss term and measure, over all ranks.
    totals: dict[str, tuple[float, float]]
    samples: int
    bad_samples: list[dict[str, Any]]
    has_finite_statistics: bool
    # What at least one rank voted for.
    votes: set[str]
    # The rows of `tracking/readings.py`'s table: each rank's own figures, or in a large job enough of them.
    readings: list[list[float]]

    def is_finite(self, terms: Iterable[str]) -> bool:
        """Return whether these loss terms, and the model's running statistics, are all finite."""
        return self.has_finite_statistics and all(math.isfinite(self.totals[term][0]) for term in terms)


@dataclass
class StepResult:
    """The outcome of one optimizer step, with its loss terms' `weights` and its groups' learning `rates`."""

    merged: Merged
    update: Update
    weights: Mapping[str, float]
    rates: dict[str, float]
    skipped: Literal["non-finite loss", "non-finite gradient", "loss scale overflow"] | None
    # Of the weights after the step. Only an exact run has one.
    fingerprint: str | None = None

    @property
    def means(self) -> dict[str, float]:
        """The step's mean losses and measures, under the keys by which they are logged."""
        return weighted_means(self.merged.totals, self.weights)


def add_totals(totals: dict[str, Any], more: Mapping[str, tuple[float, float]]) -> None:
    """Add each (sum, count) in `more` to `totals`, in place."""
    for name, (total, count) in more.items():
        total_before, count_before = totals.get(name, (0.0, 0.0))
        totals[name] = (total_before + total, count_before + count)


def weighted_means(
    totals: Mapping[str, tuple[float, float]], weights: Mapping[str, float]
) -> dict[str, float]:
    """Turn each (sum, count) into a mean, and add up the weighted loss.

    Returns:
        `loss`, `loss/<term>` for each term in `weights`, and each other measure under its own name. Whatever
            has a count of 0 is left out, and so is `loss` if every term has.
    """
    means = {name: total / count for name, (total, count) in totals.items() if count}
    terms = {term: means.pop(term) for term in weights if term in means}
    if not terms:
        return means
    loss = sum((weights[term] * mean for term, mean in terms.items()), 0.0)
    return {"loss": loss, **{f"loss/{term}": mean for term, mean in terms.items()}, **means}
