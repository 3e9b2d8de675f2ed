"""The token grids, from coarse to fine: their places in a sequence, their resizing and their loss weights."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional


class Scales:
    """The square token grids of an image, laid end to end in one sequence.

    A grid of vectors has the shape [batch, side², channels], row by row.

    Attributes:
        sides: The side of each grid.
        sizes: The number of tokens in each.
        spans: Each one's slice of the sequence.
        length: The number of tokens in all.
    """

    def __init__(self, sides: Sequence[int]) -> None:
        self.sides = tuple(sides)
        self.sizes = [side * side for side in sides]
        self.spans = [slice(*ends) for ends in pairwise([0, *accumulate(self.sizes)])]
        self.length = sum(self.sizes)

    def __len__(self) -> int:
        return len(self.sides)

    def shrink(self, full: Tensor, scale: int) -> Tensor:
        """Average-pool a grid of the finest size down to the size of `scale`."""
        return _resize(full, self.sides[-1], self.sides[scale])

    def enlarge(self, grid: Tensor, scale: int) -> Tensor:
        """Interpolate a grid of the size of `scale` bicubically up to the finest size."""
        return _resize(grid, self.sides[scale], self.sides[-1])

    def hidden_counts(self, ratio: float) -> list[int]:
        """Return how many tokens each scale hides at a mask ratio. The first hides none."""
        return [0, *(math.ceil(ratio * size) for size in self.sizes[1:])]

    def weights(self, weighting: str | Sequence[float], counts: Sequence[int]) -> Tensor:
        """Return the weight of each scale's mean loss. The weights add up to 1.

        Args:
            weighting: "log-normal", "tokens", "equal", or a number for each scale.
            counts: How many tokens each scale predicts. One that predicts none has no weight.
        """
        if weighting == "log-normal":
            sides = torch.tensor(self.sides, dtype=torch.float64)
            weighting = (-((sides.flip(0) - sides.mean()) / sides.std()).square() / 2).exp().tolist()
        elif isinstance(weighting, str):
            weighting = counts if weighting == "tokens" else [1] * len(self)
        weights = torch.tensor(
            [weight if count else 0.0 for weight, count in zip(weighting, counts, strict=True)]
        )
        return weights / weights.sum()


def _resize(grid: Tensor, side: int, new_side: int) -> Tensor:
    return grid if side == new_side else _resize_matrix(side, new_side, grid.device) @ grid


@cache
def _resize_matrix(side: int, new_side: int, device: torch.device) -> Tensor:
    """Express pooling or interpolation as a matrix [new_side², side²].

    On a GPU, the gradient of a matrix product is deterministic, and those of the two operations are not.
    """
    identity = torch.eye(side, dtype=torch.float64)[None, None]
    if new_side < side:
        one_axis = functional.adaptive_avg_pool2d(identity, (new_side, side))[0, 0]
    else:
        one_axis = functional.interpolate(identity, (new_side, side), mode="bicubic")[0, 0]
    return torch.kron(one_axis, one_axis).float().to(device)
