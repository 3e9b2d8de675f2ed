"""One optimizer step. Losses are sums over global counts, so any split of the batch gives the same step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ds_train.contrast import Step, gather_step, with_contrasts
from ds_train.data.loader import MicroBatch
from ds_train.runtime.ranks import Ranks
from ds_train.runtime.zero import Update, ZeroEngine
from ds_train.tally import Merged, Tally, weighted_means
from ds_train.task import Engine, Pairs
from ds_train.tracking.meter import Meter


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


def optimizer_step(
    engine: Engine[Any],
    zero: ZeroEngine,
    ranks: Ranks,
    step: int,
    micro_batches: Sequence[MicroBatch],
    votes: Callable[[], Mapping[str, bool]],
    meter: Meter,
) -> StepResult:
    """`micro_batches` are this rank's share, fillers included. Votes and readings ride on the step's sums."""
    context = micro_batches[0].job.context
    weights = engine.weights(context)
    rates = zero.optimizer.set_rates(done=step - 1)
    ranks.pulse.mark()
    factors = _term_factors(weights, micro_batches, ranks)
    others = _embed_step(engine, zero, ranks, micro_batches) if engine.negatives_span_step(context) else None

    tally, statistics = Tally(), dict[str, Tensor]()
    for position, micro_batch in enumerate(micro_batches):
        if position:
            zero.next_micro_batch()
        ranks.pulse.mark()
        ranks.seed_torch(micro_batch.job.seed)
        with meter.forward():
            outcome = engine.losses(zero.model, micro_batch.on(ranks.device))
        outcome = with_contrasts(outcome, others if micro_batch.weight else None)
        sums = torch.stack([outcome.sums[term].float() for term in weights])
        ranks.pulse.mark()
        zero.backward((sums * factors).sum() * micro_batch.weight)
        ranks.pulse.mark()
        tally.add(outcome, micro_batch)
        for name, value in outcome.statistics.items():
            statistics[name] = statistics.get(name, 0) + value.detach().float() * micro_batch.weight

    statistics = {name: ranks.sum(statistics[name]) for name in sorted(statistics)}
    tally.add_finiteness(statistics.values())
    summed, interpret = tally.start_merging(ranks, votes(), meter.read())

    def decide(values: list[float]) -> Merged:
        merged = interpret(values)
        counted = [term for term in weights if weights[term] and merged.totals[term][1]]
        zero.optimizer.move_only(counted if merged.is_finite(weights) else [])
        return merged

    update, merged = zero.step(summed, decide)
    ranks.pulse.mark()

    skipped = update.skipped if merged.is_finite(weights) else "non-finite loss"
    if statistics and merged.samples and not skipped:
        with torch.no_grad():
            engine.absorb(zero.module, statistics)
    return StepResult(merged, update, weights, rates, skipped)


@torch.no_grad()
def _embed_step(
    engine: Engine[Any], zero: ZeroEngine, ranks: Ranks, micro_batches: Sequence[MicroBatch]
) -> Step:
    """A first pass, which keeps nothing but embeddings."""
    embedded = []
    for micro_batch in micro_batches:
        ranks.seed_torch(micro_batch.job.seed)
        pairs = engine.pairs(zero.model, micro_batch.on(ranks.device))
        ranks.pulse.mark()
        kept = slice(None if micro_batch.weight else 0)
        embedded.append({term: Pairs(a[kept], b[kept], scale) for term, (a, b, scale) in pairs.items()})
    return gather_step(embedded, len(micro_batches[0].job.picks), ranks.concatenate)


def _term_factors(weights: Mapping[str, float], micro_batches: Sequence[MicroBatch], ranks: Ranks) -> Tensor:
    """weight·world/count for each term: DeepSpeed's average over ranks then leaves weight·sum/count."""
    local = [sum(batch.counts[term] * batch.weight for batch in micro_batches) for term in weights]
    counts = ranks.sum(ranks.tensor(local))
    return torch.where(counts > 0, ranks.tensor(list(weights.values())) * ranks.world / counts, 0).float()
