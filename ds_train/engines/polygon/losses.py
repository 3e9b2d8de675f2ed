"""The loss of the tokens, and that of Sinkhorn's soft permutation, in fp32."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

_FLOOR = -100


def token_loss(logits: Tensor, targets: Tensor, coordinates: int, spread: float) -> Tensor:
    """Each token's cross-entropy. With a `spread`, a coordinate's target is a bell over its neighbours."""
    tokens, targets = torch.arange(logits.shape[-1], device=logits.device), targets[..., None]
    wanted = (tokens == targets).float()
    if spread:
        bell = (-((tokens - targets) / spread).square() / 2).exp() * (tokens < coordinates)
        wanted = torch.where(targets < coordinates, functional.normalize(bell, p=1, dim=-1), wanted)
    return -(wanted * logits.float().log_softmax(dim=-1)).sum(dim=-1)


def log_matching(scores: Tensor, dustbin: Tensor, rounds: int) -> Tensor:
    """The logarithm of each slot's chances of each successor."""
    scores, slots = scores.float(), scores.shape[-1]
    bordered = functional.pad(scores - dustbin, (0, 1, 0, 1))  # Shifting all scores alike changes nothing.
    columns = _ColumnShifts.apply(bordered, rounds)
    return (scores + columns[:, None, :slots]).log_softmax(dim=-1)


class _ColumnShifts(torch.autograd.Function):
    """Scales rows and columns in turn. It keeps one vector for each scaling, and recomputes the matrices."""

    @staticmethod
    def forward(context: Any, scores: Tensor, rounds: int) -> Tensor:
        views, totals = _views(scores), _log_totals(scores)
        shifts = [scores.new_zeros(scores.shape[:2])]
        for at in range(2 * rounds):
            shifts.append(totals - (views[at % 2] + shifts[-1][:, None]).logsumexp(dim=-1))
        context.save_for_backward(scores, torch.stack(shifts))
        return shifts[-1]

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        scores, shifts = context.saved_tensors
        views, totals = _views(scores), _log_totals(scores)
        sums = [torch.zeros_like(view) for view in views]
        for at in reversed(range(len(shifts) - 1)):
            shares = (views[at % 2] + shifts[at][:, None]).add_((shifts[at + 1] - totals)[..., None]).exp_()
            sums[at % 2] += shares.mul_(-gradient[..., None])
            gradient = shares.sum(dim=1)
        return sums[0] + sums[1].mT, None


def _views(scores: Tensor) -> tuple[Tensor, Tensor]:
    return scores, scores.mT.contiguous()


def _log_totals(scores: Tensor) -> Tensor:
    """Each slot sums to 1, and the border to their number."""
    slots = scores.shape[-1] - 1
    return functional.pad(scores.new_zeros(slots), (0, 1), value=math.log(slots))


def matching_loss(log_chances: Tensor, successors: Tensor) -> Tensor:
    """Binary cross-entropy, as each tile's mean over its pairs."""
    places = torch.arange(log_chances.shape[-1], device=successors.device)
    is_top = log_chances.argmax(dim=-1, keepdim=True) == places
    others = log_chances.masked_fill(is_top, -math.inf)
    # A row's top chance may round to 1, but the rest of the row is its complement.
    complements = torch.where(is_top, others.logsumexp(dim=-1, keepdim=True), torch.log1p(-others.exp()))
    return (
        -torch.where(successors[..., None] == places, log_chances, complements)
        .clamp(min=_FLOOR)
        .mean(dim=(1, 2))
    )
