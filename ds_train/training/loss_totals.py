"""Add up losses and measures over micro-batches, then over ranks, with one read from the device."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from ds_train.data.loader import MicroBatch
from ds_train.distributed.ranks import Ranks
from ds_train.task import Outcome
from ds_train.tracking.step_results import Merged


class LossTotals:
    """One rank's sums for a step or an evaluation. `weights` has the terms that must be returned."""

    def __init__(self, weights: Mapping[str, float] | None = None) -> None:
        self._weights = weights
        self._statistics: list[str] = []
        self._is_empty = True
        self._ranks_agree = False
        self._pairs: dict[str, list[Any]] = {}
        self._samples = 0
        self._bad_samples: list[dict[str, Any]] = []
        self._not_finite: Any = 0

    def add(self, outcome: Outcome, micro_batch: MicroBatch) -> None:
        """Add one micro-batch, or refuse it if its keys are not those of the others."""
        self._check_keys(outcome, micro_batch)
        terms = {term: (total, micro_batch.counts[term]) for term, total in outcome.sums.items()}
        for name, (total, count) in {**terms, **outcome.measures}.items():
            pair = self._pairs.setdefault(name, [0, 0])
            if micro_batch.weight:
                pair[0], pair[1] = pair[0] + total.detach().double(), pair[1] + count
        self._samples += len(micro_batch.rows)
        self._bad_samples += micro_batch.bad_samples

    def _check_keys(self, outcome: Outcome, micro_batch: MicroBatch) -> None:
        if self._weights is not None:
            _require(self._weights, "`weights`", outcome.sums, "the sums that `losses` returns")
            _require(outcome.sums, "the sums that `losses` returns", self._weights, "`weights`")
        _require(outcome.sums, "the sums that `losses` returns", micro_batch.counts, "`counts`")
        for name in outcome.measures:
            if name in outcome.sums or name == "loss":
                raise UserError(f"the measure {name!r} would be logged in place of a loss; rename it")
        if not self._is_empty:
            _require_same([self._pairs, [*outcome.sums, *outcome.measures]], "micro-batches")
        self._is_empty = False
        self._statistics = sorted({*self._statistics, *outcome.statistics})

    def check_ranks(self, ranks: Ranks) -> None:
        """After the last micro-batch, raise on all ranks if their keys differ or one of them has failed."""
        if self._ranks_agree:
            return
        answers = ranks.roll_call((sorted(self._pairs), self._statistics))
        _require_same([names for names, _ in answers], "ranks")
        _require_same([statistics for _, statistics in answers], "ranks")
        self._ranks_agree = True

    def add_finiteness(self, tensors: Iterable[Tensor]) -> None:
        self._not_finite += sum((~tensor.isfinite()).sum() for tensor in tensors)

    def merge(self, ranks: Ranks) -> Merged:
        summed, interpret = self.start_merging(ranks, {}, ())
        return interpret(summed.tolist())

    def start_merging(
        self, ranks: Ranks, votes: Mapping[str, bool], reading: Sequence[float]
    ) -> tuple[Tensor, Callable[[list[float]], Merged]]:
        """The sums, still on the device, and what to call once they have been read."""
        self.check_ranks(ranks)
        names = sorted(self._pairs)
        values = [self._samples, len(self._bad_samples), self._not_finite]
        values += [value for name in names for value in self._pairs[name]]
        by_rank = np.zeros((ranks.world, len(reading)))
        by_rank[ranks.rank] = reading
        known = np.append(list(votes.values()), by_rank)

        def interpret(summed: list[float]) -> Merged:
            cast = {vote for vote, count in zip(votes, summed, strict=False) if count}
            readings = np.reshape(summed[len(votes) : len(known)], by_rank.shape).tolist()
            samples, bad, not_finite, *flat = summed[len(known) :]
            bad_samples = [one for part in ranks.gather(self._bad_samples) for one in part] if bad else []
            totals = dict(zip(names, zip(flat[::2], flat[1::2], strict=True), strict=True))
            return Merged(totals, int(samples), bad_samples, not not_finite, cast, readings)

        stacked = torch.cat([ranks.tensor(known), torch.stack(list(map(ranks.tensor, values)))])
        return ranks.sum(stacked), interpret


def check_counts(weights: Mapping[str, float], micro_batches: Iterable[MicroBatch]) -> None:
    """Refuse a loss term that has a weight and no count."""
    for micro_batch in micro_batches:
        _require(weights, "`weights`", micro_batch.counts, "`counts`")


def _require(terms: Iterable[str], source: str, others: Collection[str], other_source: str) -> None:
    for term in terms:
        if term not in others:
            found = ", ".join(map(repr, others)) or "nothing"
            raise UserError(f"the loss term {term!r} is in {source}, but not in {other_source} ({found})")


def _require_same(key_lists: Sequence[Iterable[str]], who: str) -> None:
    keys = [set(names) for names in key_lists]
    uneven = set.union(*keys) - set.intersection(*keys)
    if uneven:
        raise UserError(
            f"`losses` returns different keys on different {who}: only some have "
            f"{', '.join(map(repr, sorted(uneven)))}. Return every key each time, "
            "with zeros where there is nothing to count"
        )
