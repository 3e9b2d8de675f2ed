"""The losses, in fp32: cross-entropy on the corner tokens, and matching on Sinkhorn's soft permutation."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

# The same floor as in torch's binary cross-entropy.
_MIN_LOG_PROBABILITY = -100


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
    """Sinkhorn's iterations in log space, with a backward pass that needs little memory.

    Autograd would keep a matrix for every half-round. This keeps a vector, and recomputes the matrix.
    """

    @staticmethod
    def forward(ctx: Any, scores: Tensor, rounds: int) -> Tensor:
        """Normalise the rows and columns of [batch, n, n] in turn, and return the columns' log scales."""
        views = _views(scores)
        marginals = _log_marginals(scores)
        potentials = [scores.new_zeros(scores.shape[:2])]
        for index in range(2 * rounds):
            potentials.append(marginals - (views[index % 2] + potentials[-1][:, None]).logsumexp(dim=-1))
        ctx.save_for_backward(scores, torch.stack(potentials))
        return potentials[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Carry the gradient [batch, n] back through the half-rounds, from last to first."""
        scores, potentials = ctx.saved_tensors
        views = _views(scores)
        marginals = _log_marginals(scores)
        score_gradients = [torch.zeros_like(view) for view in views]
        for index in reversed(range(len(potentials) - 1)):
            weights = (
                (views[index % 2] + potentials[index][:, None])
                .add_((potentials[index + 1] - marginals)[..., None])
                .exp_()
            )
            score_gradients[index % 2] += weights.mul_(-gradient[..., None])
            gradient = weights.sum(dim=1)
        return score_gradients[0] + score_gradients[1].mT, None


def _views(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores by rows and by columns, for the even and the odd half-rounds."""
    return scores, scores.mT.contiguous()


def _log_marginals(scores: Tensor) -> Tensor:
    """Return the log of what each row or column must sum to: 1, and for the dustbin the slot count."""
    slots = scores.shape[-1] - 1
    return functional.pad(scores.new_zeros(slots), (0, 1), value=math.log(slots))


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
