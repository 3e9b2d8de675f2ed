"""The losses: cross-entropy on the corner tokens, and matching on Sinkhorn's soft permutation."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

# The same floor as in torch's binary cross-entropy.
_MIN_LOG_PROBABILITY = -100
# Sinkhorn's matrix has no entry below this, so that its scales stay within fp64, which ends at e^709.
_MIN_LOG_ENTRY = -600


def token_loss(logits: Tensor, targets: Tensor, coordinates: int, spread: float) -> Tensor:
    """Return each token's cross-entropy, [batch, length].

    Args:
        logits: [batch, length, vocabulary].
        targets: [batch, length].
        coordinates: The tokens below this are coordinates.
        spread: If above 0, a coordinate's target is a Gaussian with this standard deviation in tokens.
    """
    tokens = torch.arange(logits.shape[-1], device=logits.device)
    targets = targets[..., None]
    distribution = (tokens == targets).float()
    if spread:
        gaussian = (-((tokens - targets) / spread).square() / 2).exp() * (tokens < coordinates)
        distribution = torch.where(
            targets < coordinates, functional.normalize(gaussian, p=1, dim=-1), distribution
        )
    return -(distribution * logits.float().log_softmax(dim=-1)).sum(dim=-1)


def log_matching(scores: Tensor, dustbin: Tensor, rounds: int) -> Tensor:
    """Turn successor scores into a soft permutation, with Sinkhorn's algorithm.

    Args:
        scores: [batch, slots, slots], for the column's corner following the row's.
        dustbin: [1], the score of having no partner.

    Returns:
        [batch, slots, slots], each row's log-probabilities over its successors.
    """
    scores = scores.float()
    slots = scores.shape[-1]
    # Shifting all scores alike changes nothing, so the dustbin's row and column can be zeros.
    bordered = functional.pad(scores - dustbin, (0, 1, 0, 1))
    columns = _Sinkhorn.apply(bordered, rounds)
    return (scores + columns[:, None, :slots]).log_softmax(dim=-1)


class _Sinkhorn(torch.autograd.Function):
    """Sinkhorn's iterations as products of a matrix and a vector, of which only the vectors are kept.

    In log space each half-round would exponentiate the whole matrix, in a dozen small GPU kernels. Here it
    takes two, and fp64 has the range that logarithms would give.
    """

    @staticmethod
    def forward(ctx: Any, scores: Tensor, rounds: int) -> Tensor:
        """Normalise the rows and columns of [batch, n, n] in turn, and return the columns' log scales."""
        # The rows are scaled first, which undoes any shift of a row.
        shifted = scores.double() - scores.amax(dim=-1, keepdim=True)
        matrix = shifted.clamp(min=_MIN_LOG_ENTRY).exp()
        views = (matrix.mT, matrix)
        marginals = _marginals(matrix)
        scales = [torch.ones_like(matrix[:, :1])]
        for index in range(2 * rounds):
            scales.append(marginals / torch.bmm(scales[-1], views[index % 2]))
        ctx.save_for_backward(matrix, torch.stack(scales))
        return scales[-1][:, 0].log().to(scores.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Carry the gradient [batch, n] back through the half-rounds, from last to first."""
        matrix, scales = ctx.saved_tensors
        views = (matrix, matrix.mT)
        # The derivative of each half-round's log scales by the sums that it divided by.
        slopes = -scales[1:] / _marginals(matrix)
        of_log_scales = gradient.double()[:, None]
        of_sums = []
        for index in reversed(range(len(slopes))):
            of_sums.append(of_log_scales * slopes[index])
            of_log_scales = torch.bmm(of_sums[-1], views[index % 2]) * scales[index]
        # A half-round adds the outer product of these two to the gradient of the matrix or its transpose.
        after = torch.cat(of_sums[::-1], dim=1)
        before = scales[:-1, :, 0].transpose(0, 1)
        of_matrix = after[:, ::2].mT @ before[:, ::2] + before[:, 1::2].mT @ after[:, 1::2]
        return (of_matrix * matrix).to(gradient.dtype), None


def _marginals(matrix: Tensor) -> Tensor:
    """Return what each row or column must sum to: 1, and for the dustbin the slot count."""
    slots = matrix.shape[-1] - 1
    return functional.pad(matrix.new_ones(slots), (0, 1), value=slots)


def matching_loss(log_probabilities: Tensor, successors: Tensor) -> Tensor:
    """Return each tile's mean binary cross-entropy over all pairs of slots, [batch].

    Args:
        log_probabilities: [batch, slots, slots], from `log_matching`.
        successors: [batch, slots], the true successor of each slot.
    """
    slots = torch.arange(log_probabilities.shape[-1], device=successors.device)
    is_top = log_probabilities.argmax(dim=-1, keepdim=True) == slots
    others = log_probabilities.masked_fill(is_top, -math.inf)
    # log(1 − p) fails where a row's top probability rounds to 1, so that one uses the sum of the others.
    complements = torch.where(is_top, others.logsumexp(dim=-1, keepdim=True), torch.log1p(-others.exp()))
    log_likelihoods = torch.where(successors[..., None] == slots, log_probabilities, complements)
    return -log_likelihoods.clamp(min=_MIN_LOG_PROBABILITY).mean(dim=(1, 2))
