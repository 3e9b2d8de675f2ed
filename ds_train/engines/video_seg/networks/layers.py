"""The parts of a post-norm transformer, and sine position embeddings."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from ds_train.engines.video_seg.config import Model


class Attention(nn.MultiheadAttention):
    """Batch-first multi-head attention that returns only its output."""

    def __init__(self, config: Model, dropout: float = 0.0) -> None:
        super().__init__(config.width, config.heads, dropout, batch_first=True)

    def forward(  # type: ignore[override]
        self, queries: Tensor, keys: Tensor, values: Tensor, real: Tensor | None = None
    ) -> Tensor:
        """Attend with [batch, length, width] tensors. `real` is [batch, keys], and false on padding."""
        return super().forward(queries, keys, values, None if real is None else ~real, need_weights=False)[0]


class Residual(nn.Module):
    """A post-norm residual connection around `branch`."""

    def __init__(self, config: Model, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(config.width)

    def forward(self, hidden: Tensor, *inputs: object) -> Tensor:
        """Add `branch(*inputs)` to [..., width], and normalise. Without inputs, the branch gets `hidden`."""
        return self.norm(hidden + self.dropout(self.branch(*(inputs or [hidden]))))


class Mlp(nn.Module):
    """Linear layers through the given widths, with ReLU and dropout between them."""

    def __init__(self, *widths: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map [..., first width] to [..., last width]."""
        *inner, last = self.layers
        for layer in inner:
            hidden = self.dropout(layer(hidden).relu())
        return last(hidden)


def attention_block(config: Model) -> Residual:
    """Build attention with its residual connection."""
    return Residual(config, Attention(config, config.dropout))


def mlp_block(config: Model) -> Residual:
    """Build a feed-forward network with its residual connection."""
    return Residual(config, Mlp(config.width, config.mlp, config.width, dropout=config.dropout))


def sines(positions: Tensor, channels: int) -> Tensor:
    """Embed positions, which are shares of a length, as [..., channels] of interleaved sines and cosines."""
    periods = 10000 ** (torch.arange(0, channels, 2, device=positions.device) / channels)
    angles = math.tau * positions[..., None] / periods
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)
