"""Post-norm transformer parts, and sine positions."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from ds_train.engines.video_seg.config import Model


class Attention(nn.MultiheadAttention):
    def __init__(self, config: Model, dropout: float = 0.0) -> None:
        super().__init__(config.width, config.heads, dropout, batch_first=True)

    def forward(  # type: ignore[override]
        self, queries: Tensor, keys: Tensor, values: Tensor, real: Tensor | None = None
    ) -> Tensor:
        return super().forward(queries, keys, values, None if real is None else ~real, need_weights=False)[0]


class Residual(nn.Module):
    """Adds a branch's result to its first argument, and normalises. The others go to the branch."""

    def __init__(self, config: Model, branch: nn.Module) -> None:
        super().__init__()
        self.branch, self.dropout, self.norm = branch, nn.Dropout(config.dropout), nn.LayerNorm(config.width)

    def forward(self, hidden: Tensor, *inputs: object) -> Tensor:
        return self.norm(hidden + self.dropout(self.branch(*(inputs or [hidden]))))


class Mlp(nn.Module):
    def __init__(self, *widths: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        *inner, last = self.layers
        for layer in inner:
            hidden = self.dropout(layer(hidden).relu())
        return last(hidden)


def attention_block(config: Model) -> Residual:
    return Residual(config, Attention(config, config.dropout))


def mlp_block(config: Model) -> Residual:
    return Residual(config, Mlp(config.width, config.mlp, config.width, dropout=config.dropout))


def sines(places: Tensor, channels: int) -> Tensor:
    """Adds an axis of interleaved sines and cosines. `places` are shares of a length."""
    periods = 10000 ** (torch.arange(0, channels, 2, device=places.device) / channels)
    angles = math.tau * places[..., None] / periods
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)
