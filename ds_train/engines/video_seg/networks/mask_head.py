"""The dynamic mask head: shared features, and a small per-pixel network whose weights each query supplies."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# The width of the mask features and of the per-pixel network.
CHANNELS = 8
# The pixels in a side of one of the mask's cells.
STRIDE = 4
# The network's three weights, then its three biases.
KERNEL_PARTS = (CHANNELS * (CHANNELS + 2), CHANNELS * CHANNELS, CHANNELS, CHANNELS, CHANNELS, 1)
_MIN_CHANNELS = 16
_NORM_GROUPS = 8


class MaskFeatures(nn.Module):
    """A feature pyramid's top-down path. `finest` is the number of channels in the map at stride 4."""

    def __init__(self, width: int, finest: int) -> None:
        super().__init__()
        widths = [width, *(max(width >> halvings, _MIN_CHANNELS) for halvings in range(5))]
        self.convolutions = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths))
        self.norms = nn.ModuleList(nn.GroupNorm(_NORM_GROUPS, channels) for channels in widths[1:])
        self.adapters = nn.ModuleList(
            nn.Conv2d(*pair, 1) for pair in zip((width, width, finest), widths[2:], strict=False)
        )
        self.output = nn.Conv2d(widths[-1], CHANNELS, 3, padding=1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Merge [images, channels, rows, columns] maps at strides 32, 16, 8 and 4 into one at stride 4."""
        hidden = maps[0]
        for index, (convolution, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            if index >= 2:
                finer = self.adapters[index - 2](maps[index - 1])
                hidden = finer + functional.interpolate(hidden, finer.shape[-2:])
            hidden = norm(convolution(hidden)).relu()
        return self.output(hidden)


def mask_logits(features: Tensor, kernels: Tensor, centres: Tensor) -> Tensor:
    """Run each query's per-pixel network on the features and on the offset from the query's centre.

    All queries read one copy of the features, and offsets are added by row and by column, to save memory.

    Args:
        features: [..., `CHANNELS`, rows, columns].
        kernels: [..., queries, `sum(KERNEL_PARTS)`], each network's weights and biases.
        centres: [..., queries, 2], as x and y in pixels.

    Returns:
        fp32 [..., queries, rows, columns].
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
    """Resize the last two axes to `size`, bilinearly."""
    flat = logits.reshape(-1, 1, *logits.shape[-2:])
    return _BilinearResize.apply(flat, list(size)).view(*logits.shape[:-2], *size)


class _BilinearResize(torch.autograd.Function):
    """Bilinear resizing whose gradient is two matrix products.

    On a GPU, torch's own gradient adds in any order, and its deterministic stand-in is slow both ways.
    """

    @staticmethod
    def forward(ctx: Any, images: Tensor, size: list[int]) -> Tensor:
        """Resize [images, 1, rows, columns] to [images, 1, *size]."""
        ctx.shape = images.shape[-2:]
        return torch.ops.aten.upsample_bilinear2d(images, size, align_corners=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Carry the gradient [images, 1, *size] back to [images, 1, rows, columns]."""
        down = _resize_matrix(ctx.shape[0], gradient.shape[-2], gradient)
        across = _resize_matrix(ctx.shape[1], gradient.shape[-1], gradient)
        return down @ (gradient @ across.T), None


def _resize_matrix(before: int, after: int, like: Tensor) -> Tensor:
    """Return what each cell along an axis gives to each resized one, as [before, after]."""
    identity = torch.eye(before, dtype=like.dtype, device=like.device)
    return functional.interpolate(identity[None], after, mode="linear")[0]
