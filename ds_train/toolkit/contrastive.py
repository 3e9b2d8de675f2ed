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
    """One modality of all the pairs in a step, from every rank. Each tensor has a row for each pair."""

    embeddings: Tensor
    # The log of each one's softmax denominator, over all of the other side.
    log_totals: Tensor
    # −∞ for the rows that are no pair, and 0 for the others.
    padding: Tensor


# Both modalities of each contrastive term.
Step = Mapping[str, tuple[Side, Side]]


def with_contrasts(outcome: Outcome, step: Step | None = None) -> Outcome:
    """Return an outcome whose `sums` also hold the contrastive loss of each of its `pairs`.

    Args:
        outcome: What `Engine.losses` returned for a micro-batch.
        step: What `gather_step` returned. Without it, negatives come from the micro-batch alone.
    """
    sums = {
        term: _within_step(pairs, *step[term]) if step else contrastive_sum(pairs)
        for term, pairs in outcome.pairs.items()
    }
    return replace(outcome, sums=outcome.sums | sums)


def contrastive_sum(pairs: Pairs) -> Tensor:
    """Sum, over the pairs, the mean of their row and column cross-entropies. No pairs give zero."""
    logits = pairs.scale * pairs.first @ pairs.second.T
    return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().sum() / 2


def gather_step(
    own: Sequence[Mapping[str, Pairs]], most: int, concatenate: Callable[[Tensor], Tensor]
) -> Step:
    """Gather the embeddings and softmax denominators of a whole step from all ranks.

    Args:
        own: The pairs of each of this rank's micro-batches, by loss term.
        most: The most pairs that a micro-batch can have. Each is padded to this length, because asking the
            other ranks for their lengths would wait for the device.
        concatenate: Joins every rank's tensor along the first axis.
    """

    def gather(parts: Iterable[Tensor], fill: float = 0.0) -> Tensor:
        padded = [
            torch.cat([part, part.new_full((most - len(part), *part.shape[1:]), fill)]) for part in parts
        ]
        return concatenate(torch.cat(padded))

    step = {}
    for term, (*_, scale) in own[0].items():
        firsts = [pairs[term].first for pairs in own]
        seconds = [pairs[term].second for pairs in own]
        first = gather(firsts)
        second = gather(seconds)
        padding = gather((part.new_zeros(len(part)) for part in firsts), -math.inf)
        first_totals = gather(((scale * part @ second.T + padding).logsumexp(1) for part in firsts), math.inf)
        second_totals = gather(
            ((scale * part @ first.T + padding).logsumexp(1) for part in seconds), math.inf
        )
        step[term] = (Side(first, first_totals, padding), Side(second, second_totals, padding))
    return step


def _within_step(pairs: Pairs, first: Side, second: Side) -> Tensor:
    """Compute a micro-batch's share of the whole step's loss, with its exact share of the gradient."""
    total = -pairs.scale * (pairs.first * pairs.second).sum()
    for own, opposite in ((pairs.first, second), (pairs.second, first)):
        similarities = own @ opposite.embeddings.T
        as_queries = (pairs.scale * similarities + opposite.padding).logsumexp(1).sum()
        # These rows are also in the other side's denominators. That gives them gradients but is counted, with
        # the scale's gradient, where those queries run.
        as_negatives = (pairs.scale.detach() * similarities - opposite.log_totals).exp().sum()
        total = total + (as_queries + (as_negatives - as_negatives.detach())) / 2
    return total
