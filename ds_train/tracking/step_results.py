"""What an optimizer step reports, and the means that are logged from it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ds_train.zero.engine import Update


@dataclass
class Merged:
    # The sum and count of each loss term and measure, over all ranks.
    totals: dict[str, tuple[float, float]]
    samples: int
    bad_samples: list[dict[str, Any]]
    has_finite_statistics: bool
    # What at least one rank voted for.
    votes: set[str]
    # Each rank's own figures.
    readings: list[list[float]]

    def is_finite(self, terms: Iterable[str]) -> bool:
        return self.has_finite_statistics and all(math.isfinite(self.totals[term][0]) for term in terms)


@dataclass
class StepResult:
    merged: Merged
    update: Update
    weights: Mapping[str, float]
    rates: dict[str, float]
    skipped: Literal["non-finite loss", "non-finite gradient", "loss scale overflow"] | None

    @property
    def means(self) -> dict[str, float]:
        return weighted_means(self.merged.totals, self.weights)


def add_totals(totals: dict[str, Any], more: Mapping[str, tuple[float, float]]) -> None:
    for name, (total, count) in more.items():
        total_before, count_before = totals.get(name, (0.0, 0.0))
        totals[name] = (total_before + total, count_before + count)


def weighted_means(
    totals: Mapping[str, tuple[float, float]], weights: Mapping[str, float]
) -> dict[str, float]:
    """`loss`, `loss/<term>` and each measure. What has no count is not reported, nor a loss of no terms."""
    means = {name: total / count for name, (total, count) in totals.items() if count}
    terms = {term: means.pop(term) for term in weights if term in means}
    if not terms:
        return means
    loss = sum((weights[term] * mean for term, mean in terms.items()), 0.0)
    return {"loss": loss, **{f"loss/{term}": mean for term, mean in terms.items()}, **means}
