"""How far apart two sets of feature vectors are."""

import torch
from torch import Tensor

NEIGHBOURS = 3
_ROWS_AT_ONCE = 2048


def frechet_distance(first: Tensor, second: Tensor) -> float:
    first, second = first.double(), second.double()
    first_spread, second_spread = torch.cov(first.T), torch.cov(second.T)
    # This product has the eigenvalues of the covariances' own, but is symmetric.
    values, vectors = torch.linalg.eigh(first_spread)
    root = vectors * values.clamp(min=0).sqrt()
    shared = torch.linalg.eigvalsh(root.T @ second_spread @ root).clamp(min=0).sqrt().sum()
    apart = (first.mean(0) - second.mean(0)).square().sum()
    return max(0.0, float(apart + first_spread.trace() + second_spread.trace() - 2 * shared))


def share_within(points: Tensor, support: Tensor) -> float:
    """The share of `points` that lie within some support point's distance to its third neighbour."""
    # A point's nearest is itself.
    nearest = (
        torch.cdist(rows, support).topk(NEIGHBOURS + 1, largest=False)
        for rows in support.split(_ROWS_AT_ONCE)
    )
    radii = torch.cat([found.values[:, -1] for found in nearest])
    inside = sum(
        int((torch.cdist(rows, support) <= radii).any(1).sum()) for rows in points.split(_ROWS_AT_ONCE)
    )
    return inside / len(points)
