"""Where an exact step keeps its sums of gradients, and how they reach the ranks that own those weights.

Every rank sums an equal piece of each parameter, so that all have the same work in every exchange. At stage 3
that is the piece whose weights it owns. At stages 1 and 2 it owns one stretch of a whole group instead, and
at stage 0 everything, so there the sums change hands once per step.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn

from ds_train.distributed.ranks import Ranks
from ds_train.zero import internals


class Transfer(NamedTuple):
    """Values of one parameter that this rank sends to another, or receives from it."""

    rank: int
    parameter: nn.Parameter
    # Where they lie in the piece that this rank sums, or in the fragment that it owns.
    span: slice


class GradientPieces:
    """This rank's fp32 sums for the `parameters` that train under DeepSpeed's `engine`.

    Attributes:
        sums: This rank's piece of each parameter's gradient, flat and padded with zeros.
        storage: The tensors that hold all of those, and otherwise zeros.
    """

    def __init__(
        self,
        engine: Any,
        optimizer: torch.optim.Optimizer,
        parameters: Sequence[nn.Parameter],
        bucket_size: int,
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        self._stepped = [tensor for _, tensor in internals.optimized_tensors(engine, optimizer)]
        self._lengths = {parameter: math.ceil(_size(parameter) / ranks.world) for parameter in parameters}
        fragments = {
            parameter: internals.owned_fragment(engine, optimizer, parameter) for parameter in parameters
        }
        self._owned = {parameter: fragment for parameter, fragment in fragments.items() if fragment}
        self._sums_what_it_owns = ranks.world == 1 or engine.zero_optimization_stage() == 3
        self._exchanges = [] if self._sums_what_it_owns else list(self._plan_exchanges(bucket_size))

    def allocate(self) -> None:
        """Make the sums, at zero."""
        if self._sums_what_it_owns:
            self._gradients = {tensor: torch.zeros_like(tensor) for tensor in self._stepped}
            self.storage = [gradient.view(-1) for gradient in self._gradients.values()]
            self.sums = {
                parameter: self._gradients[owned.flat]
                .view(-1)
                .narrow(0, owned.offset, self._lengths[parameter])
                for parameter, owned in self._owned.items()
            }
            return
        lengths = list(self._lengths.values())
        self.storage = [torch.zeros(sum(lengths), device=self._ranks.device)]
        self.sums = dict(zip(self._lengths, self.storage[0].split(lengths), strict=True))

    def send_to_owners(self) -> dict[Tensor, Tensor]:
        """Return the gradient of each tensor that this rank's optimizer steps, and give up the sums."""
        if not self._sums_what_it_owns:
            self._gradients = {tensor: torch.zeros_like(tensor) for tensor in self._stepped}
        for sends, receives in self._exchanges:
            self._exchange(sends, receives)
        gradients = self._gradients
        del self._gradients, self.sums, self.storage
        return gradients

    def _exchange(self, sends: list[Transfer], receives: list[Transfer]) -> None:
        """Carry out one all-to-all. Both lists are in the order of the other rank."""
        nothing = self.storage[0][:0]
        outgoing = torch.cat([nothing, *(self.sums[parameter][span] for _, parameter, span in sends)])
        lengths = [span.stop - span.start for _, _, span in receives]
        incoming = nothing.new_empty(sum(lengths))
        distributed.all_to_all_single(incoming, outgoing, self._by_rank(receives), self._by_rank(sends))
        for (_, parameter, span), values in zip(receives, incoming.split(lengths), strict=True):
            owned = self._owned[parameter]
            owned.of(self._gradients[owned.flat])[span] = values

    def _by_rank(self, transfers: list[Transfer]) -> list[int]:
        """Count the values that go to, or come from, each rank."""
        counts = [0] * self._ranks.world
        for rank, _, span in transfers:
            counts[rank] += span.stop - span.start
        return counts

    def _plan_exchanges(self, bucket_size: int) -> Iterator[tuple[list[Transfer], list[Transfer]]]:
        """Yield what this rank sends and receives, for about a bucket of parameters at a time."""
        ranks = self._ranks
        fragments = [self._owned.get(parameter) for parameter in self._lengths]
        own_spans = [(owned.start, owned.start + owned.size) if owned else (0, 0) for owned in fragments]
        # [world, parameters, 2]: the start and stop of what each rank owns.
        owned_spans = ranks.concatenate(ranks.tensor([own_spans])).long().cpu().numpy()

        sends: list[Transfer] = []
        receives: list[Transfer] = []
        values = 0
        for index, (parameter, length) in enumerate(self._lengths.items()):
            summed_spans = length * (np.arange(ranks.world)[:, None] + [0, 1])
            sends += _overlaps(parameter, summed_spans[ranks.rank], owned_spans[:, index])
            receives += _overlaps(parameter, owned_spans[ranks.rank, index], summed_spans)
            values += _size(parameter)
            if values >= bucket_size or index == len(self._lengths) - 1:
                yield sorted(sends, key=_other_rank), sorted(receives, key=_other_rank)
                sends = []
                receives = []
                values = 0


def _overlaps(parameter: nn.Parameter, own: np.ndarray, by_rank: np.ndarray) -> Iterator[Transfer]:
    """Yield the part of the span `own` [2] that lies in each span of `by_rank` [world, 2], if any does."""
    spans = by_rank.clip(*own) - own[0]
    for rank in np.flatnonzero(spans[:, 1] > spans[:, 0]).tolist():
        yield Transfer(rank, parameter, slice(*spans[rank].tolist()))


def _other_rank(transfer: Transfer) -> int:
    return transfer.rank


def _size(parameter: nn.Parameter) -> int:
    return math.prod(internals.full_shape(parameter))
