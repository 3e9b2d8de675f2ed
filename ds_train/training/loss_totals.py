"""Add up losses and measures over micro-batches, and then over ranks, with one read from the device."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from ds_train.data.loader import MicroBatch
from ds_train.distributed.ranks import Ranks
from ds_train.task import Outcome
from ds_train.tracking.readings import reading_table
from ds_train.tracking.step_results import Merged

_SUMS = "the sums that `losses` returns"


class LossTotals:
    """One rank's sums for a step or an evaluation.

    Args:
        terms: The loss terms that every micro-batch must return.
    """

    def __init__(self, terms: Collection[str]) -> None:
        self._terms = terms
        # Each micro-batch's sum and count, for each loss term and measure. The sums stay on the device.
        self._totals: dict[str, list[tuple[Any, Any]]] = {}
        self._statistic_names: set[str] = set()
        self._samples = 0
        self._bad_samples: list[dict[str, Any]] = []
        self._non_finite: Any = 0
        self._ranks_agree = False

    def add(self, outcome: Outcome, micro_batch: MicroBatch) -> None:
        """Add one micro-batch, or refuse it if its keys are not those of the others."""
        self._check_keys(outcome, micro_batch)
        losses = {term: (total, micro_batch.counts[term]) for term, total in outcome.sums.items()}
        for name, (total, count) in {**losses, **outcome.measures}.items():
            pair = (total.detach(), count) if micro_batch.weight else (0, 0)
            self._totals.setdefault(name, []).append(pair)
        self._statistic_names.update(outcome.statistics)
        self._samples += len(micro_batch.rows)
        self._bad_samples += micro_batch.bad_samples

    def _check_keys(self, outcome: Outcome, micro_batch: MicroBatch) -> None:
        require_terms(self._terms, "`weights`", outcome.sums, _SUMS)
        require_terms(outcome.sums, _SUMS, self._terms, "`weights`")
        require_terms(outcome.sums, _SUMS, micro_batch.counts, "`counts`")
        for name in outcome.measures:
            if name in outcome.sums or name == "loss":
                raise UserError(f"the measure {name!r} would be logged in place of a loss; rename it")
        if self._totals:
            _require_same_keys([self._totals, [*outcome.sums, *outcome.measures]], "micro-batches")

    def check_ranks(self, ranks: Ranks) -> None:
        """Raise on all ranks if their keys differ, or one has failed. Call it after the last `add`."""
        if self._ranks_agree:
            return
        answers = ranks.roll_call((sorted(self._totals), sorted(self._statistic_names)))
        for keys_by_rank in zip(*answers, strict=True):
            _require_same_keys(keys_by_rank, "ranks")
        self._ranks_agree = True

    def count_non_finite(self, tensors: Iterable[Tensor]) -> None:
        """Note NaNs and infinities in these tensors, for which the step will be skipped."""
        self._non_finite += sum((~tensor.isfinite()).sum() for tensor in tensors)

    def merge(self, ranks: Ranks) -> Merged:
        """Sum over the ranks, and wait for the result."""
        sums, read_sums = self.start_merging(ranks, votes={}, readings=())
        return read_sums(sums.tolist())

    def start_merging(
        self, ranks: Ranks, votes: Mapping[str, bool], readings: Sequence[float]
    ) -> tuple[Tensor, Callable[[list[float]], Merged]]:
        """Sum everything over the ranks in one all-reduce, without waiting for the device.

        Args:
            votes: This rank's wishes. One is carried if any rank has it.
            readings: This rank's times and memory, which every rank gets to see.

        Returns:
            The flat sums on the device, and a function that takes their values once they have been read.
        """
        self.check_ranks(ranks)
        table = reading_table(ranks, readings)
        first_sum = len(votes) + table.numel()
        names = sorted(self._totals)
        columns = [column for name in names for column in zip(*self._totals[name], strict=True)]

        def read_sums(sums: list[float]) -> Merged:
            samples, bad_count, non_finite, *totals = sums[first_sum:]
            bad_by_rank = ranks.gather(self._bad_samples) if bad_count else []
            return Merged(
                totals={name: (totals[2 * index], totals[2 * index + 1]) for index, name in enumerate(names)},
                samples=int(samples),
                bad_samples=[sample for of_rank in bad_by_rank for sample in of_rank],
                has_finite_statistics=not non_finite,
                votes={vote for vote, count in zip(votes, sums, strict=False) if count},
                readings=np.reshape(sums[len(votes) : first_sum], table.shape).tolist(),
            )

        tallies = _vector([self._samples, len(self._bad_samples), self._non_finite], ranks)
        flat = torch.cat([ranks.tensor(list(votes.values())), table.flatten(), tallies])
        if not columns:
            return ranks.sum(flat), read_sums
        rows = _vector([value for column in columns for value in column], ranks).view(len(columns), -1).T
        if ranks.is_exact:
            return torch.cat([ranks.sum(flat), ranks.sum_micro_batches(rows)]), read_sums
        return ranks.sum(torch.cat([flat, rows.sum(0)])), read_sums


def _vector(values: Sequence[Any], ranks: Ranks) -> Tensor:
    """Join numbers and scalar tensors into an fp64 vector on the device, with one copy from the host."""
    on_device = {
        index: value
        for index, value in enumerate(values)
        if isinstance(value, Tensor) and value.device == ranks.device
    }
    vector = ranks.tensor([0.0 if index in on_device else float(value) for index, value in enumerate(values)])
    if on_device:
        places = torch.tensor(list(on_device)).to(ranks.device, non_blocking=True)
        vector[places] = torch.stack([value.double() for value in on_device.values()])
    return vector


def require_terms(terms: Iterable[str], source: str, others: Collection[str], other_source: str) -> None:
    """Refuse a loss term that one of the engine's methods gives and another lacks. The sources name them."""
    for term in terms:
        if term not in others:
            found = ", ".join(map(repr, others)) or "nothing"
            raise UserError(f"the loss term {term!r} is in {source}, but not in {other_source} ({found})")


def _require_same_keys(key_lists: Sequence[Iterable[str]], where: str) -> None:
    key_sets = [set(keys) for keys in key_lists]
    uneven = set.union(*key_sets) - set.intersection(*key_sets)
    if uneven:
        raise UserError(
            f"`losses` returns different keys on different {where}: only some have "
            f"{', '.join(map(repr, sorted(uneven)))}. Return every key each time, "
            "with zeros where there is nothing to count"
        )
