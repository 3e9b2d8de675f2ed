"""Weighted sums of bilinear samples from several feature maps: the core of deformable attention."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.video_seg.config import Shape


def weighted_samples(values: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Sum weighted bilinear samples from every level. Outside a map, samples are zero.

    One embedding bag for each query and head never stores the samples, as `grid_sample` must. Its gradient
    is also deterministic on a GPU.

    Args:
        values: [images, cells, heads, channels], with the levels end to end.
        levels: What `level_table` returned.
        locations: [images, queries, heads, levels, points, 2], as x and y from 0 to 1.
        weights: [images, queries, heads, levels, points].

    Returns:
        [images, queries, heads, channels].
    """
    images, cells, heads, channels = values.shape
    widths, heights, starts = levels.T.repeat_interleave(weights.shape[-1], dim=1)
    weights = weights.flatten(-2)
    x, y = locations.flatten(-3, -2).unbind(-1)
    columns, rows = _neighbours(x, widths), _neighbours(y, heights)
    first = starts + cells * torch.arange(images * heads, device=values.device).view(images, 1, heads, 1)
    lines = [(first.int() + row * widths, share * weights) for row, share in rows]
    indices = torch.cat([line + column for line, _ in lines for column, _ in columns], dim=-1)
    shares = torch.cat([down * across for _, down in lines for _, across in columns], dim=-1)
    summed = functional.embedding_bag(
        indices.flatten(0, 2),
        values.transpose(1, 2).reshape(-1, channels).float(),
        per_sample_weights=shares.flatten(0, 2),
        mode="sum",
    )
    return summed.view(images, -1, heads, channels).to(values.dtype)


def _neighbours(locations: Tensor, lengths: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the cell on either side of each location along one axis, with its interpolation weight."""
    exact = locations * lengths - 0.5
    below = exact.detach().floor()
    beyond = exact - below
    pairs = []
    for cell, share in ((below.int(), 1 - beyond), (below.int() + 1, beyond)):
        inside = cell.clamp(min=0).minimum(lengths - 1)
        pairs.append((inside, share * (inside == cell)))
    return pairs


def level_table(shapes: Sequence[Shape], device: torch.device) -> Tensor:
    """Return each level's columns, rows and first cell, as int32 [levels, 3]."""
    starts = accumulate((height * width for height, width in shapes), initial=0)
    table = [(width, height, start) for (height, width), start in zip(shapes, starts, strict=False)]
    return torch.tensor(table, dtype=torch.int32).to(device, non_blocking=True)
