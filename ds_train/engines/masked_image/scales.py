"""The token grids, coarse to fine: where each lies in a sequence, how it is resized, and what it weighs."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional


class Scales:
    def __init__(self, sides: Sequence[int]) -> None:
        self.sides = tuple(sides)
        self.sizes = [side * side for side in sides]
        self.spans = [slice(*ends) for ends in pairwise([0, *accumulate(self.sizes)])]
        self.length = sum(self.sizes)

    def __len__(self) -> int:
        return len(self.sides)

    def shrink(self, full: Tensor, scale: int) -> Tensor:
        """Average pooling. Grids here are [batch, cells, channels], row by row."""
        return _resize(full, self.sides[-1], self.sides[scale])

    def enlarge(self, grid: Tensor, scale: int) -> Tensor:
        return _resize(grid, self.sides[scale], self.sides[-1])

    def hidden_counts(self, ratio: float) -> list[int]:
        """The first scale is never hidden."""
        return [0, *(math.ceil(ratio * size) for size in self.sizes[1:])]

    def weights(self, weighting: str | Sequence[float], counts: Sequence[int]) -> Tensor:
        """Of each scale's mean loss, given how many tokens it predicts. They add up to one."""
        if weighting == "log-normal":
            sides = torch.tensor(self.sides, dtype=torch.float64)
            weighting = (-((sides.flip(0) - sides.mean()) / sides.std()).square() / 2).exp().tolist()
        elif isinstance(weighting, str):
            weighting = counts if weighting == "tokens" else [1] * len(self)
        weights = torch.tensor(
            [weight * (count > 0) for weight, count in zip(weighting, counts, strict=True)]
        )
        return weights / weights.sum()


def _resize(grid: Tensor, side: int, new_side: int) -> Tensor:
    return grid if side == new_side else _resizing(side, new_side, grid.device) @ grid


@cache
def _resizing(side: int, new_side: int, device: torch.device) -> Tensor:
    """As a matrix, because on a GPU neither operation has a deterministic gradient."""
    rows = torch.eye(side, dtype=torch.float64)[None, None]
    if new_side < side:
        along = functional.adaptive_avg_pool2d(rows, (new_side, side))[0, 0]
    else:
        along = functional.interpolate(rows, (new_side, side), mode="bicubic")[0, 0]
    return torch.kron(along, along).float().to(device)
