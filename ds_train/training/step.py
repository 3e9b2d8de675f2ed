"""One optimizer step. Losses are sums over global counts, so any split of the batch gives the same step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_train.data.loader import MicroBatch
from ds_train.distributed.ranks import Ranks
from ds_train.task import Engine, Outcome, Pairs
from ds_train.toolkit.contrastive import Step, gather_step, with_contrasts
from ds_train.tracking.meter import Meter
from ds_train.tracking.step_results import Merged, StepResult
from ds_train.training.loss_totals import LossTotals, check_counts
from ds_train.zero.engine import ZeroEngine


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
    check_counts(weights, micro_batches)
    rates = zero.optimizer.set_rates(done=step - 1)
    ranks.heartbeat.mark()
    factors = _term_factors(weights, micro_batches, ranks)

    def compute_loss(micro_batch: MicroBatch, others: Step | None) -> tuple[Outcome, Tensor]:
        ranks.seed_generators(micro_batch.job.seed)
        with meter.forward():
            outcome = engine.losses(zero.model, micro_batch.on(ranks.device))
        outcome = with_contrasts(outcome, others if micro_batch.weight else None)
        if weights.keys() - outcome.sums.keys():
            tally.add(outcome, micro_batch)  # It refuses the missing term by name.
        sums = torch.stack([outcome.sums[term].float() for term in weights])
        return outcome, (sums * factors).sum() * micro_batch.weight

    tally, statistics = LossTotals(weights), dict[str, Tensor]()
    with zero.passes.step():
        others = (
            _embed_step(engine, zero, ranks, micro_batches) if engine.negatives_span_step(context) else None
        )
        for index, micro_batch in enumerate(micro_batches):
            if index:
                zero.next_micro_batch()
            ranks.heartbeat.mark()
            is_counted = bool(micro_batch.weight)
            compute = partial(compute_loss, micro_batch, others)
            outcome, loss = zero.passes.forward(compute, ("losses", context.group), index, is_counted)
            tally.add(outcome, micro_batch)
            if index == len(micro_batches) - 1:
                tally.check_ranks(ranks)
            ranks.heartbeat.mark()
            zero.passes.backward(loss, is_counted)
            ranks.heartbeat.mark()
            for name, value in outcome.statistics.items():
                statistics[name] = statistics.get(name, 0) + value.detach().float() * micro_batch.weight

    without_gradient, running_statistics = zero.passes.finish(statistics)
    zero.optimizer.leave_alone(without_gradient)
    statistics = {name: ranks.sum(statistics[name]) for name in sorted(statistics)}
    tally.add_finiteness([*statistics.values(), *running_statistics])
    summed, interpret = tally.start_merging(ranks, votes(), meter.read())

    def decide(values: list[float]) -> Merged:
        merged = interpret(values)
        counted = [term for term in weights if weights[term] and merged.totals[term][1]]
        zero.optimizer.move_only(counted if merged.is_finite(weights) else [])
        return merged

    update, merged = zero.step(summed, decide)
    ranks.heartbeat.mark()

    skipped = update.skipped if merged.is_finite(weights) else "non-finite loss"
    if skipped:
        zero.passes.undo()
    elif statistics and merged.samples:
        with torch.no_grad(), zero.passes.absorbing():
            engine.absorb(zero.module, statistics)
    return StepResult(merged, update, weights, rates, skipped)


@torch.no_grad()
def _embed_step(
    engine: Engine[Any], zero: ZeroEngine, ranks: Ranks, micro_batches: Sequence[MicroBatch]
) -> Step:
    """A first pass, which keeps nothing but embeddings."""

    def embed(micro_batch: MicroBatch) -> tuple[dict[str, Pairs], None]:
        ranks.seed_generators(micro_batch.job.seed)
        return engine.pairs(zero.model, micro_batch.on(ranks.device)), None

    embedded = []
    for index, micro_batch in enumerate(micro_batches):
        kind = ("pairs", micro_batch.job.context.group)
        pairs, _ = zero.passes.forward(
            partial(embed, micro_batch), kind, index, is_counted=bool(micro_batch.weight)
        )
        ranks.heartbeat.mark()
        kept = slice(None if micro_batch.weight else 0)
        embedded.append({term: Pairs(a[kept], b[kept], scale) for term, (a, b, scale) in pairs.items()})
    return gather_step(embedded, len(micro_batches[0].job.picks), ranks.concatenate)


def _term_factors(weights: Mapping[str, float], micro_batches: Sequence[MicroBatch], ranks: Ranks) -> Tensor:
    """weight·world/count for each term: DeepSpeed's average over ranks then leaves weight·sum/count."""
    local = [sum(batch.counts[term] * batch.weight for batch in micro_batches) for term in weights]
    counts = ranks.sum(ranks.tensor(local))
    return torch.where(counts > 0, ranks.tensor(list(weights.values())) * ranks.world / counts, 0).float()
