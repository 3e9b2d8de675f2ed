"""A dual encoder's softmax or sigmoid loss, with negatives from a micro-batch or a whole step.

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
from torch.nn import functional

from ds_train.task import Outcome, Pairs


class Side(NamedTuple):
    """One modality of all the pairs in a step. Each tensor has the same rows on any number of ranks."""

    embeddings: Tensor
    # −∞ for the rows that are no pair, and 0 for the others.
    padding: Tensor
    # The log of each row's softmax denominator, over all of the other side. The sigmoid loss has none.
    log_totals: Tensor | None = None


# Both modalities of each contrastive term.
Step = Mapping[str, tuple[Side, Side]]


def with_contrasts(outcome: Outcome, step: Step | None = None) -> Outcome:
    """Return an outcome whose `sums` also hold the contrastive loss of each of its `pairs`.

    Args:
        outcome: What `Engine.losses` returned for a micro-batch.
        step: What `gather_step` returned. Without it, negatives come from the micro-batch alone.
    """
    sums = {
        term: _share_of_step(pairs, *step[term]) if step else contrastive_sum(pairs)
        for term, pairs in outcome.pairs.items()
    }
    return replace(outcome, sums=outcome.sums | sums)


def contrastive_sum(pairs: Pairs) -> Tensor:
    """Sum the loss over the pairs. No pairs give zero.

    A pair's softmax loss is the mean of its row's and its column's cross-entropies. Its sigmoid loss is the
    sum of its row's binary cross-entropies.
    """
    logits = pairs.scale * pairs.first @ pairs.second.T
    if pairs.bias is None:
        return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().sum() / 2
    signs = 2 * torch.eye(len(logits), device=logits.device) - 1
    return -functional.logsigmoid(signs * (logits + pairs.bias)).sum()


def gather_step(
    own: Sequence[Mapping[str, Pairs]], count: int, most: int, concatenate: Callable[[Tensor], Tensor]
) -> Step:
    """Gather a whole step's embeddings from all ranks, in the order of the step's micro-batches.

    The order and the number of the rows decide how the loss rounds, so neither depends on the ranks.

    Args:
        own: The pairs of each of this rank's micro-batches, by loss term. They were dealt out round-robin.
        count: The number of micro-batches in the step. Those after them are fillers, and are dropped.
        most: The most pairs that a micro-batch can have. Each is padded to this length, because asking the
            other ranks for their lengths would wait for the device.
        concatenate: Joins every rank's tensor along the first axis.
    """

    def gather(parts: Iterable[Tensor], fill: float = 0.0) -> Tensor:
        padded = [
            torch.cat([part, part.new_full((most - len(part), *part.shape[1:]), fill)]) for part in parts
        ]
        by_rank = concatenate(torch.stack(padded)[None])  # [ranks, rounds, most, ...]
        return by_rank.transpose(0, 1).flatten(0, 2)[: count * most]

    def log_totals(parts: list[Tensor], scale: Tensor, opposite: Side) -> Tensor:
        logits = (scale * part @ opposite.embeddings.T + opposite.padding for part in parts)
        return gather((rows.logsumexp(1) for rows in logits), math.inf)

    step = {}
    for term, (_, _, scale, bias) in own[0].items():
        firsts = [pairs[term].first for pairs in own]
        seconds = [pairs[term].second for pairs in own]
        padding = gather((part.new_zeros(len(part)) for part in firsts), -math.inf)
        first = Side(gather(firsts), padding)
        second = Side(gather(seconds), padding)
        if bias is None:
            first = first._replace(log_totals=log_totals(firsts, scale, second))
            second = second._replace(log_totals=log_totals(seconds, scale, first))
        step[term] = (first, second)
    return step


def _share_of_step(pairs: Pairs, first: Side, second: Side) -> Tensor:
    """Compute a micro-batch's share of the whole step's loss, with its exact share of the gradient."""
    if pairs.bias is None:
        return _softmax_share(pairs, first, second)
    return _sigmoid_share(pairs, pairs.bias, first, second)


def _softmax_share(pairs: Pairs, first: Side, second: Side) -> Tensor:
    total = -pairs.scale * (pairs.first * pairs.second).sum()
    for own, opposite in ((pairs.first, second), (pairs.second, first)):
        assert opposite.log_totals is not None
        similarities = own @ opposite.embeddings.T
        as_queries = (pairs.scale * similarities + opposite.padding).logsumexp(1).sum()
        # These rows are also in the other side's denominators. That gives them gradients but is counted, with
        # the scale's gradient, where those queries run.
        as_negatives = (pairs.scale.detach() * similarities - opposite.log_totals).exp().sum()
        total = total + (as_queries + (as_negatives - as_negatives.detach())) / 2
    return total


def _sigmoid_share(pairs: Pairs, bias: Tensor, first: Side, second: Side) -> Tensor:
    """A negative costs softplus(logit), and a pair that less its logit."""
    scale = pairs.scale
    matching = scale * (pairs.first * pairs.second).sum(1) + bias
    rows = functional.softplus(scale * (pairs.first @ second.embeddings.T) + bias + second.padding).sum()
    # Its columns give `pairs.second` gradients, but are counted where their rows run.
    logits = scale.detach() * (pairs.second @ first.embeddings.T) + bias.detach() + first.padding
    columns = functional.softplus(logits).sum()
    return rows - matching.sum() + (columns - columns.detach())
