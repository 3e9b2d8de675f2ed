"""Mask features, and the small per-pixel network whose weights each query supplies."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

CHANNELS, STRIDE = 8, 4
# The network's three weights, then its three biases.
KERNEL_PARTS = (CHANNELS * (CHANNELS + 2), CHANNELS * CHANNELS, CHANNELS, CHANNELS, CHANNELS, 1)
_NARROWEST, _GROUPS = 16, 8


class MaskFeatures(nn.Module):
    def __init__(self, width: int, finest: int) -> None:
        super().__init__()
        widths = [width, *(max(width >> halvings, _NARROWEST) for halvings in range(5))]
        self.convolutions = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths))
        self.norms = nn.ModuleList(nn.GroupNorm(_GROUPS, channels) for channels in widths[1:])
        self.adapters = nn.ModuleList(
            nn.Conv2d(*pair, 1) for pair in zip((width, width, finest), widths[2:], strict=False)
        )
        self.output = nn.Conv2d(widths[-1], CHANNELS, 3, padding=1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """From the maps at strides 32, 16, 8 and 4."""
        hidden = maps[0]
        for at, (convolution, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            if at >= 2:
                finer = self.adapters[at - 2](maps[at - 1])
                hidden = finer + functional.interpolate(hidden, finer.shape[-2:])
            hidden = norm(convolution(hidden)).relu()
        return self.output(hidden)


def mask_logits(features: Tensor, kernels: Tensor, centres: Tensor) -> Tensor:
    """[..., queries, rows, columns], in fp32.

    `features` is [..., channels, rows, columns]. `kernels` and `centres` are [..., queries, n], the latter
    in pixels. All queries read the one copy of the features, and coordinates are added by row and by column.
    """
    rows, columns = features.shape[-2:]
    first, second, third, *biases = (part[..., None] for part in kernels.float().split(KERNEL_PARTS, dim=-1))
    on_features, on_x, on_y = first.view(*kernels.shape[:-1], CHANNELS, -1).split((CHANNELS, 1, 1), dim=-1)
    x, y = (
        centres[..., axis, None, None] - STRIDE * (torch.arange(length, device=centres.device) + 0.5)
        for axis, length in enumerate((columns, rows))
    )
    hidden = on_features.flatten(-3, -2) @ features.float().flatten(-2)
    hidden = hidden.view(*on_x.shape[:-1], rows, columns) + (on_x * x + biases[0])[..., None, :]
    hidden = hidden.add_((on_y * y)[..., None]).relu_().flatten(-2)
    hidden = (second.view(*on_x.shape[:-1], CHANNELS) @ hidden).add_(biases[1]).relu_()
    return (third.mT @ hidden + biases[2]).view(*kernels.shape[:-1], rows, columns)


def enlarged(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Resizes the last two axes bilinearly."""
    flat = logits.reshape(-1, 1, *logits.shape[-2:])
    return functional.interpolate(flat, tuple(size), mode="bilinear").view(*logits.shape[:-2], *size)
