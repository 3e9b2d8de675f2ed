"""Multi-scale residual vector quantisation, always in fp32, with a moving-average codebook."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.masked_image.config import Tokenizer
from ds_train.engines.masked_image.scales import Scales
from ds_train.toolkit.reproducibility import tf32_products

REFINERS = 4


def refiner_of(scale: int, scales: int) -> int:
    """Return the index of the refiner that a scale uses, out of `scales` in all.

    The refiners sit at even points from 1/12 to 11/12 of the way through the scales, and a scale takes the
    nearest. Ties go to the later one, as the published weights expect.
    """
    position = (Fraction(scale, scales - 1) - Fraction(1, 12)) / Fraction(10, 12) * (REFINERS - 1)
    return math.floor(position + Fraction(1, 2))


class Refiner(nn.Conv2d):
    """Averages a grid with its own 3×3 convolution.

    The convolution is written as a matrix product, because a GPU's convolutions round to TF32.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3)

    def forward(self, grid: Tensor) -> Tensor:
        """Refine a square grid [batch, cells, channels], and keep its shape."""
        side = math.isqrt(grid.shape[1])
        padded = functional.pad(grid.unflatten(1, (side, side)), (0, 0, 1, 1, 1, 1))
        shifts = [
            padded[:, down : down + side, across : across + side] for down in range(3) for across in range(3)
        ]
        kernel = self.weight.float().permute(2, 3, 1, 0).flatten(0, 2)
        assert self.bias is not None
        return (grid + torch.cat(shifts, dim=-1).flatten(1, 2) @ kernel + self.bias.float()) / 2


class Stage(NamedTuple):
    """The quantisation of one scale."""

    # The residual that this scale had to match: [batch, side², channels].
    target: Tensor
    # The nearest code to each of its vectors: [batch, side²].
    tokens: Tensor
    # The sum of this scale and the coarser ones: [batch, cells, channels].
    latent: Tensor


class Quantizer(nn.Module):
    """Describes a latent as token grids of rising size, each coding what the coarser ones missed.

    In the shapes below, `cells` counts the finest grid, and `positions` counts all the grids, coarsest first.
    """

    codebook: Tensor
    # A running average of how often each code is chosen, where 1 is a fair share.
    usage: Tensor

    def __init__(self, codes: int, channels: int, scales: Scales) -> None:
        super().__init__()
        self.scales = scales
        self.refiners = nn.ModuleList(Refiner(channels) for _ in range(REFINERS))
        # The first steps replace these codes with real vectors. Zeros would overflow the norms.
        codebook = np.random.default_rng(0).normal(0, 0.3, (codes, channels))
        self.register_buffer("codebook", torch.tensor(codebook, dtype=torch.float32))
        self.register_buffer("usage", torch.zeros(codes))

    @tf32_products(False)
    def forward(self, latent: Tensor) -> list[Stage]:
        """Quantise a latent [batch, cells, channels], and return a `Stage` for each scale."""
        stages = []
        running_sum = torch.zeros_like(latent)
        squared_norms = self.codebook.square().sum(-1)
        for scale in range(len(self.scales)):
            target = self.scales.shrink((latent - running_sum).detach(), scale)
            distances = torch.addmm(squared_norms, target.flatten(0, 1), self.codebook.T, alpha=-2)
            tokens = distances.argmin(-1).view(target.shape[:2])
            running_sum = running_sum + self.detail(tokens, scale)
            stages.append(Stage(target, tokens, running_sum))
        return stages

    def detail(self, tokens: Tensor, scale: int, left_out: Tensor | None = None) -> Tensor:
        """Return what one scale's tokens add to the latent.

        Args:
            tokens: [batch, side²].
            left_out: Boolean [batch, side²], true for tokens to treat as zero vectors.

        Returns:
            [batch, cells, channels].
        """
        vectors = self.codebook[tokens]
        if left_out is not None:
            vectors = vectors.masked_fill(left_out[..., None], 0)
        return self.refiners[refiner_of(scale, len(self.scales))](self.scales.enlarge(vectors, scale))

    def details(self, tokens: Tensor, left_out: Tensor | None = None) -> Iterator[Tensor]:
        """Yield each scale's `detail`, from `tokens` and `left_out` of shape [batch, positions]."""
        for scale, span in enumerate(self.scales.spans):
            yield self.detail(tokens[:, span], scale, None if left_out is None else left_out[:, span])

    def latent(self, tokens: Tensor, left_out: Tensor | None = None) -> Tensor:
        """Rebuild the latent [batch, cells, channels] from tokens [batch, positions]."""
        return torch.stack(list(self.details(tokens, left_out))).sum(0)

    def coarser_inputs(self, tokens: Tensor) -> Tensor:
        """Return the sum of all coarser scales at each position but the first: the generator's input.

        Args:
            tokens: [batch, positions].

        Returns:
            [batch, positions − 1, channels].
        """
        running_sums = accumulate(islice(self.details(tokens), len(self.scales) - 1))
        return torch.cat(
            [self.scales.shrink(total, scale) for scale, total in enumerate(running_sums, 1)], dim=1
        )

    def own_inputs(self, tokens: Tensor, left_out: Tensor | None = None) -> Tensor:
        """Return what its own scale adds at each position but the first, for the masked branch.

        The shapes are those of `coarser_inputs`.
        """
        pooled = [
            self.scales.shrink(detail, scale) for scale, detail in enumerate(self.details(tokens, left_out))
        ]
        return torch.cat(pooled[1:], dim=1)

    def update_codebook(self, totals: dict[str, Tensor], config: Tokenizer) -> None:
        """Move each code towards the mean of its vectors, and restart the codes that are hardly used.

        Args:
            totals: The results of `codebook_statistics`, summed over a step's micro-batches.
        """
        assigned = totals["assigned"] / totals["assigned"][:, -1].mean()  # A fair share now counts 1.
        spares = totals["spares"]
        usage = torch.lerp(assigned[:, -1], self.usage, config.decay)
        sums = torch.lerp(assigned[:, :-1], self.codebook * self.usage[:, None], config.decay)
        moved = torch.where(assigned[:, -1:] > 0, sums / usage[:, None], self.codebook)
        revived = (usage <= config.revive_below) & (spares[:, -1] > 0)
        self.codebook.copy_(torch.where(revived[:, None], spares[:, :-1] / spares[:, -1:], moved))
        self.usage.copy_(usage.masked_fill(revived, 1.0))


def codebook_statistics(stages: list[Stage], codes: int, micro_batches: int) -> dict[str, Tensor]:
    """Sum a micro-batch's vectors by code, for `Quantizer.update_codebook`.

    Returns:
        Two tensors [codes, channels + 1] of summed vectors, with their count in the last column. "assigned"
        has the vectors that chose each code, and "spares" random ones from which it may restart. Each
        micro-batch offers spares for only its share of the codes, so that most are a single real vector.
    """
    targets = torch.cat([stage.target.flatten(0, 1) for stage in stages])
    tokens = torch.cat([stage.tokens.flatten() for stage in stages])
    counted = torch.cat([targets, torch.ones_like(targets[:, :1])], dim=1)
    spares = counted[torch.randint(len(counted), (codes,), device=counted.device)]
    return {
        "assigned": torch.zeros_like(spares).index_add_(0, tokens, counted),
        "spares": spares * (torch.rand(codes, 1, device=counted.device) < 1 / micro_batches),
    }
