"""One optimizer step.

Each loss term is a sum, divided by its count in the whole global batch. So the gradient is the same however
the batch is split into micro-batches and ranks. `_loss_scales` is where losses, and with them gradients, are
scaled.
"""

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
from ds_train.training.loss_totals import LossTotals, require_terms
from ds_train.zero.engine import ZeroEngine


class TrainingStep:
    """Takes optimizer steps with a task's losses and its DeepSpeed engine.

    Attributes:
        is_updating: True from the start of an update to its end, when the weights belong to no step.
    """

    def __init__(self, engine: Engine[Any], zero: ZeroEngine, ranks: Ranks, meter: Meter) -> None:
        self._engine = engine
        self._zero = zero
        self._ranks = ranks
        self._meter = meter
        self.is_updating = False

    def run(
        self, step: int, micro_batches: Sequence[MicroBatch], votes: Callable[[], Mapping[str, bool]]
    ) -> StepResult:
        """Accumulate the micro-batches' gradients, and update the weights unless something is not finite.

        Args:
            step: The step's number, from 1.
            micro_batches: This rank's share of the global batch, with any fillers.
            votes: Gives this rank's wishes to save or stop, which travel with the sums of the losses.
        """
        zero = self._zero
        weights = self._engine.weights(micro_batches[0].job.context)
        rates = zero.optimizer.set_rates(done=step - 1)
        totals, statistics = self._accumulate_gradients(micro_batches, weights)

        unused_parameters, running_statistics = zero.passes.finish(statistics)
        zero.optimizer.leave_alone(unused_parameters)
        statistics = {name: self._ranks.sum_micro_batches(statistics[name]) for name in sorted(statistics)}
        totals.count_non_finite([*statistics.values(), *running_statistics])
        self.is_updating = True
        sums, read_sums = totals.start_merging(self._ranks, votes(), self._meter.read())

        def choose_groups_to_update(values: list[float]) -> Merged:
            merged = read_sums(values)
            counted_terms = [term for term in weights if weights[term] and merged.totals[term][1]]
            zero.optimizer.move_only(counted_terms if merged.is_finite(weights) else [])
            return merged

        update, merged = zero.step(sums, choose_groups_to_update)
        self._ranks.heartbeat.mark()

        skipped = update.skipped if merged.is_finite(weights) else "non-finite loss"
        if skipped:
            zero.passes.undo()
        elif statistics and merged.samples:
            with torch.no_grad(), zero.passes.absorbing():
                self._engine.absorb(zero.module, statistics)
        self.is_updating = False
        fingerprint = zero.fingerprint() if self._ranks.is_exact else None
        return StepResult(merged, update, weights, rates, skipped, fingerprint)

    def _accumulate_gradients(
        self, micro_batches: Sequence[MicroBatch], weights: Mapping[str, float]
    ) -> tuple[LossTotals, dict[str, Tensor]]:
        """Run each micro-batch forwards and backwards. Returns this rank's loss totals and statistics."""
        passes = self._zero.passes
        heartbeat = self._ranks.heartbeat
        context = micro_batches[0].job.context
        heartbeat.mark()
        scales = _loss_scales(weights, micro_batches, self._zero.loss_factor, self._ranks)
        totals = LossTotals(weights)
        statistics: dict[str, Tensor] = {}
        row_count = len(micro_batches) if self._ranks.is_exact else 1  # An exact sum needs each one apart.

        with passes.step():
            negatives = self._embed_step(micro_batches) if self._engine.negatives_span_step(context) else None
            for index, micro_batch in enumerate(micro_batches):
                if index > 0:
                    self._zero.next_micro_batch()
                is_counted = bool(micro_batch.weight)

                heartbeat.mark()
                forward = partial(self._forward, micro_batch, weights, scales, negatives)
                outcome, loss = passes.forward(
                    forward, ("losses", context.group), index, is_counted=is_counted
                )
                totals.add(outcome, micro_batch)
                if index == len(micro_batches) - 1:
                    totals.check_ranks(self._ranks)

                heartbeat.mark()
                passes.backward(loss, is_counted=is_counted)
                heartbeat.mark()
                for name, value in outcome.statistics.items():
                    if name not in statistics:
                        statistics[name] = value.new_zeros((row_count, *value.shape), dtype=torch.float32)
                    statistics[name][index % row_count] += value.detach() * micro_batch.weight
        return totals, statistics

    def _forward(
        self, micro_batch: MicroBatch, weights: Mapping[str, float], scales: Tensor, negatives: Step | None
    ) -> tuple[Outcome, Tensor]:
        """Compute a micro-batch's outcome, and the scaled loss to backpropagate. A filler's is zero."""
        self._ranks.seed_generators(micro_batch.job.seed)
        with self._meter.forward():
            outcome = self._engine.losses(self._zero.model, micro_batch.on(self._ranks.device))
        outcome = with_contrasts(outcome, negatives if micro_batch.weight else None)
        require_terms(weights, "`weights`", outcome.sums, "the sums that `losses` returns")
        sums = torch.stack([outcome.sums[term].float() for term in weights])
        return outcome, (sums * scales).sum() * micro_batch.weight

    @torch.no_grad()
    def _embed_step(self, micro_batches: Sequence[MicroBatch]) -> Step:
        """Embed the whole global batch without gradients, to serve as each micro-batch's negatives."""

        def embed(micro_batch: MicroBatch) -> tuple[dict[str, Pairs], None]:
            self._ranks.seed_generators(micro_batch.job.seed)
            return self._engine.pairs(self._zero.model, micro_batch.on(self._ranks.device)), None

        embeddings = []
        for index, micro_batch in enumerate(micro_batches):
            is_counted = bool(micro_batch.weight)
            route = ("pairs", micro_batch.job.context.group)
            pairs, _ = self._zero.passes.forward(
                partial(embed, micro_batch), route, index, is_counted=is_counted
            )
            self._ranks.heartbeat.mark()
            rows = slice(None if is_counted else 0)
            embeddings.append(
                {
                    term: one._replace(first=one.first[rows], second=one.second[rows])
                    for term, one in pairs.items()
                }
            )
        count = self._engine.recipe.train.micro_batches
        return gather_step(embeddings, count, len(micro_batches[0].job.picks), self._ranks.concatenate)


def check_counts(engine: Engine[Any], micro_batches: Sequence[MicroBatch]) -> None:
    """Refuse a loss term that has a weight and no count."""
    if not micro_batches:
        return
    weights = engine.weights(micro_batches[0].job.context)  # A step's micro-batches share one context.
    for micro_batch in micro_batches:
        require_terms(weights, "`weights`", micro_batch.counts, "`counts`")


def _loss_scales(
    weights: Mapping[str, float], micro_batches: Sequence[MicroBatch], factor: int, ranks: Ranks
) -> Tensor:
    """Compute what each term's sum is multiplied by: weight × `factor` / its count on all ranks.

    The factor is the world size where DeepSpeed averages over the ranks, which leaves weight × sum / count.

    Returns:
        [terms], on the device. A term with no count has a scale of zero.
    """
    own_counts = [[batch.counts[term] * batch.weight for term in weights] for batch in micro_batches]
    counts = ranks.sum_micro_batches(ranks.tensor(own_counts))
    scales = ranks.tensor(list(weights.values())) * factor / counts
    return torch.where(counts > 0, scales, 0).float()
