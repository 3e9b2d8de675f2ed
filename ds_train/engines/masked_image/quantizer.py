"""Residual quantisation over the scales, always in fp32."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.masked_image.scales import Scales
from ds_train.modeling.precision import tf32_products

REFINERS = 4


def refiner_of(scale: int, scales: int) -> int:
    """The nearest of even points from 1/12 to 11/12. Ties go to the later, as published weights need."""
    position = (Fraction(scale, scales - 1) - Fraction(1, 12)) / Fraction(10, 12) * (REFINERS - 1)
    return math.floor(position + Fraction(1, 2))


class Refiner(nn.Conv2d):
    """Half a grid plus half its convolution, as a matrix product: a GPU's convolutions round to TF32."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3)

    def forward(self, grid: Tensor) -> Tensor:
        side = math.isqrt(grid.shape[1])
        padded = functional.pad(grid.unflatten(1, (side, side)), (0, 0, 1, 1, 1, 1))
        shifts = [
            padded[:, down : down + side, across : across + side] for down in range(3) for across in range(3)
        ]
        kernel = self.weight.float().permute(2, 3, 1, 0).flatten(0, 2)
        assert self.bias is not None
        return (grid + torch.cat(shifts, dim=-1).flatten(1, 2) @ kernel + self.bias.float()) / 2


class Stage(NamedTuple):
    # What the scale had to match, its tokens, and the latent that the scales so far add up to.
    target: Tensor
    tokens: Tensor
    latent: Tensor


class Quantizer(nn.Module):
    codebook: Tensor
    # A running average of how often each code is chosen, where 1 is a fair share.
    usage: Tensor

    def __init__(self, codes: int, channels: int, scales: Scales) -> None:
        super().__init__()
        self.scales = scales
        self.refiners = nn.ModuleList(Refiner(channels) for _ in range(REFINERS))
        # These serve until the first steps replace them with real vectors. Zeros would overflow the norms.
        first = np.random.default_rng(0).normal(0, 0.3, (codes, channels))
        self.register_buffer("codebook", torch.tensor(first, dtype=torch.float32))
        self.register_buffer("usage", torch.zeros(codes))

    @tf32_products(False)
    def forward(self, latent: Tensor) -> list[Stage]:
        stages, so_far, lengths = [], torch.zeros_like(latent), self.codebook.square().sum(-1)
        for scale in range(len(self.scales)):
            target = self.scales.shrink((latent - so_far).detach(), scale)
            distances = torch.addmm(lengths, target.flatten(0, 1), self.codebook.T, alpha=-2)
            tokens = distances.argmin(-1).view(target.shape[:2])
            so_far = so_far + self.detail(tokens, scale)
            stages.append(Stage(target, tokens, so_far))
        return stages

    def detail(self, tokens: Tensor, scale: int, left_out: Tensor | None = None) -> Tensor:
        """What one scale's tokens add to the latent."""
        vectors = self.codebook[tokens]
        if left_out is not None:
            vectors = vectors.masked_fill(left_out[..., None], 0)
        return self.refiners[refiner_of(scale, len(self.scales))](self.scales.enlarge(vectors, scale))

    def details(self, tokens: Tensor, left_out: Tensor | None = None) -> Iterator[Tensor]:
        for scale, span in enumerate(self.scales.spans):
            yield self.detail(tokens[:, span], scale, None if left_out is None else left_out[:, span])

    def latent(self, tokens: Tensor, left_out: Tensor | None = None) -> Tensor:
        return torch.stack(list(self.details(tokens, left_out))).sum(0)

    def coarser_inputs(self, tokens: Tensor) -> Tensor:
        """For each position after the first, what the coarser scales add up to there."""
        so_far, inputs = torch.zeros((), device=tokens.device), []
        for scale, detail in zip(range(1, len(self.scales)), self.details(tokens), strict=False):
            so_far = so_far + detail
            inputs.append(self.scales.shrink(so_far, scale))
        return torch.cat(inputs, dim=1)

    def own_inputs(self, tokens: Tensor, left_out: Tensor | None = None) -> Tensor:
        """For each position after the first, what its own scale adds there."""
        pooled = [
            self.scales.shrink(detail, scale) for scale, detail in enumerate(self.details(tokens, left_out))
        ]
        return torch.cat(pooled[1:], dim=1)
