"""The symmetric contrastive loss of a dual encoder, with negatives from a micro-batch or a whole step.

For a whole step, every micro-batch is first embedded without gradients. Each is then run again, and meets the
others' embeddings as constants. Its gradients are its exact share of one large batch's, and no matrix of
similarities is larger than a micro-batch times the step.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ds_train.task import Outcome, Pairs


class Side(NamedTuple):
    """One modality of a step's pairs."""

    embeddings: Tensor
    # The log of each one's softmax denominator, over all of the other side.
    log_totals: Tensor
    # −∞ for the rows that are no pair, and 0 for the others.
    padding: Tensor


Step = Mapping[str, tuple[Side, Side]]


def with_contrasts(outcome: Outcome, step: Step | None = None) -> Outcome:
    sums = {
        term: _within_step(pairs, *step[term]) if step else contrastive_sum(pairs)
        for term, pairs in outcome.pairs.items()
    }
    return replace(outcome, sums=outcome.sums | sums)


def contrastive_sum(pairs: Pairs) -> Tensor:
    """The mean of the row and column cross-entropies, summed over the pairs. Zero if there are none."""
    logits = pairs.scale * pairs.first @ pairs.second.T
    return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().sum() / 2


def gather_step(
    own: Sequence[Mapping[str, Pairs]], most: int, concatenate: Callable[[Tensor], Tensor]
) -> Step:
    """`own` has this rank's micro-batches, of `most` pairs at most. `concatenate` joins all ranks' rows.

    Each is padded to that length, because asking the others for theirs would wait for the device.
    """

    def joined(parts: Iterable[Tensor], fill: float = 0.0) -> Tensor:
        padded = (
            torch.cat([part, part.new_full((most - len(part), *part.shape[1:]), fill)]) for part in parts
        )
        return concatenate(torch.cat(list(padded)))

    step = {}
    for term, (*_, scale) in own[0].items():
        firsts, seconds = [pairs[term].first for pairs in own], [pairs[term].second for pairs in own]
        first, second = joined(firsts), joined(seconds)
        padding = joined((part.new_zeros(len(part)) for part in firsts), -math.inf)
        totals = [
            joined(((scale * part @ opposite.T + padding).logsumexp(1) for part in parts), math.inf)
            for parts, opposite in ((firsts, second), (seconds, first))
        ]
        step[term] = (Side(first, totals[0], padding), Side(second, totals[1], padding))
    return step


def _within_step(pairs: Pairs, first: Side, second: Side) -> Tensor:
    total = -pairs.scale * (pairs.first * pairs.second).sum()
    for own, opposite in ((pairs.first, second), (pairs.second, first)):
        similarities = own @ opposite.embeddings.T
        as_queries = (pairs.scale * similarities + opposite.padding).logsumexp(1).sum()
        # These rows are also in the other side's denominators. That gives them gradients but is counted, with
        # the scale's gradient, where those queries run.
        as_negatives = (pairs.scale.detach() * similarities - opposite.log_totals).exp().sum()
        total = total + (as_queries + (as_negatives - as_negatives.detach())) / 2
    return total
