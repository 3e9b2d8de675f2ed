"""Muon on partitioned weights. It replaces the momentum of each matrix with a nearly orthogonal matrix.

Momentum and the final update work on each rank's own pieces. Only the orthogonalisation needs a whole
matrix, so the matrices are dealt out in rounds, one to each rank, which sends the result back in pieces.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from ds_train.distributed.ranks import Ranks
from ds_train.zero.updates import Part, move_towards

# The quintic Newton-Schulz iteration of Jordan et al. (2024), with the settings of `torch.optim.Muon`.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_SMALLEST_NORM = 1e-7
# The usual root mean square of AdamW's update. With the same, Muon can share its rate and weight decay.
_UPDATE_RMS = 0.2


class Matrix(NamedTuple):
    """A parameter that Muon trains."""

    name: str
    shape: tuple[int, ...]
    # How many of its values each rank holds. They follow each other in the order of the ranks.
    pieces: list[int]


def muon_step(
    matrices: Sequence[Matrix],
    parts: Mapping[str, Part],
    ranks: Ranks,
    *,
    lr: float,
    momentum: float,
    weight_decay: float,
) -> None:
    """Update this rank's pieces of the matrices, and their momentum. All ranks call this together.

    Args:
        matrices: The same on every rank.
        parts: This rank's piece of each matrix, by name, if it has one.
    """
    by_size = sorted(matrices, key=lambda matrix: math.prod(matrix.shape))  # So that ranks finish together.
    for first in range(0, len(by_size), ranks.world):
        dealt = by_size[first : first + ranks.world]
        directions = [_direction(parts.get(matrix.name), momentum, ranks.device) for matrix in dealt]
        is_replicated = all(min(matrix.pieces) == math.prod(matrix.shape) for matrix in dealt)
        share_out = _orthogonalize_copies if is_replicated else _orthogonalize_pieces
        for matrix, update in zip(dealt, share_out(dealt, directions, ranks), strict=True):
            if matrix.name in parts:
                weights = parts[matrix.name].weights
                rate = lr * _UPDATE_RMS * math.sqrt(max(matrix.shape))
                weights.mul_(1 - lr * weight_decay).sub_(update.to(weights).mul_(rate))


def _direction(part: Part | None, momentum: float, device: torch.device) -> Tensor:
    """Advance a piece's momentum, and return its Nesterov direction: flat, in bf16 and on the device."""
    if part is None:
        return torch.empty(0, dtype=torch.bfloat16, device=device)
    velocity = part.moments[0]
    move_towards(velocity, part.gradient, 1 - momentum)
    direction = velocity.clone()
    move_towards(direction, part.gradient, 1 - momentum)
    return direction.bfloat16().to(device)


def _orthogonalize_pieces(dealt: Sequence[Matrix], pieces: list[Tensor], ranks: Ranks) -> Sequence[Tensor]:
    """Have rank i collect and orthogonalise matrix i. Return this rank's piece of each result."""
    has_matrix = ranks.rank < len(dealt)
    sent_sizes = [len(piece) for piece in pieces] + [0] * (ranks.world - len(dealt))
    received_sizes = dealt[ranks.rank].pieces if has_matrix else [0] * ranks.world
    own = torch.cat(pieces)
    whole = own.new_empty(sum(received_sizes))
    distributed.all_to_all_single(whole, own, received_sizes, sent_sizes)
    if has_matrix:
        whole = orthogonalize(whole.view(dealt[ranks.rank].shape)).flatten()
    distributed.all_to_all_single(own, whole, sent_sizes, received_sizes)
    return own.split(sent_sizes[: len(dealt)])


def _orthogonalize_copies(dealt: Sequence[Matrix], copies: list[Tensor], ranks: Ranks) -> Sequence[Tensor]:
    """Have rank i orthogonalise matrix i, where every rank holds all of each. Return the flat results."""
    if ranks.rank < len(dealt):
        copies[ranks.rank] = orthogonalize(copies[ranks.rank].view(dealt[ranks.rank].shape)).flatten()
    if ranks.world > 1:
        for owner, copy in enumerate(copies):
            distributed.broadcast(copy, owner)
    return copies


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and with singular values near 1.

    Args:
        matrix: [rows, columns], in bf16.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix  # Its Gram matrix is the smaller one.
    wide = wide / wide.norm().clamp(min=_SMALLEST_NORM)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        wide = torch.addmm(wide, polynomial, wide, beta=_LINEAR)
    return wide.T if is_tall else wide
