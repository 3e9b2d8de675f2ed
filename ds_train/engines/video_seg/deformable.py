"""Deformable DETR (Zhu et al., arXiv 2010.04159) on each frame. Tensors are [clips, frames, tokens, width].

transformers' layers would sample in the model's own precision, and wait for the device in each encoder layer.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

from ds_train.engines.video_seg.cells import Cells
from ds_train.engines.video_seg.config import Model
from ds_train.engines.video_seg.layers import Residual, attention_block, mlp_block
from ds_train.engines.video_seg.sampling import Shape, weighted_samples

LEVELS, POINTS = 4, 4


class DeformableAttention(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.heads, width = config.heads, config.width
        self.sampling_offsets = nn.Linear(width, self.heads * LEVELS * POINTS * 2)
        self.attention_weights = nn.Linear(width, self.heads * LEVELS * POINTS)
        self.value_proj, self.output_proj = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, queries: Tensor, references: Tensor, tokens: Tensor, cells: Cells) -> Tensor:
        """`references` are points or boxes, relative to the unpadded picture."""
        offsets = self.sampling_offsets(queries).float().unflatten(-1, (self.heads, LEVELS, POINTS, 2))
        weights = self.attention_weights(queries).float().unflatten(-1, (self.heads, -1)).softmax(dim=-1)
        references = references[..., None, None, None, :]
        shares = cells.shares[:, None, None, None, :, None]
        is_box = references.shape[-1] == 4
        steps = (
            references[..., 2:] * shares / (2 * POINTS)
            if is_box
            else _cell_sizes(tuple(cells.shapes), shares.device)
        )
        values = self.value_proj(tokens) * cells.real[:, None, :, None]
        sampled = weighted_samples(
            values.flatten(0, 1).unflatten(-1, (self.heads, -1)),
            cells.shapes,
            torch.addcmul(references[..., :2] * shares, offsets, steps).flatten(0, 1),
            weights.flatten(0, 1).unflatten(-1, (LEVELS, POINTS)),
        )
        return self.output_proj(sampled.reshape(queries.shape))


@lru_cache(maxsize=64)
def _cell_sizes(shapes: Sequence[Shape], device: torch.device) -> Tensor:
    return torch.tensor([[(1 / width, 1 / height)] for height, width in shapes], device=device)


def first_offsets(heads: int) -> Tensor:
    """Each head starts looking in a direction of its own, one to four cells away."""
    angles = math.tau * torch.arange(heads) / heads
    directions = torch.stack([angles.cos(), angles.sin()], dim=-1)
    directions /= directions.abs().amax(dim=-1, keepdim=True)
    return (
        (directions[:, None, None] * torch.arange(1, POINTS + 1)[:, None]).repeat(1, LEVELS, 1, 1).flatten()
    )


class EncoderLayer(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.deformable, self.mlp = Residual(config, DeformableAttention(config)), mlp_block(config)

    def forward(self, tokens: Tensor, positions: Tensor, cells: Cells) -> Tensor:
        return self.mlp(self.deformable(tokens, tokens + positions, cells.centres[:, None], tokens, cells))


class DecoderLayer(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.attention = attention_block(config)
        self.deformable, self.mlp = Residual(config, DeformableAttention(config)), mlp_block(config)

    def forward(
        self, queries: Tensor, positions: Tensor, references: Tensor, tokens: Tensor, cells: Cells
    ) -> Tensor:
        flat = queries.flatten(0, 1)
        placed = flat + positions
        queries = self.attention(flat, placed, placed, flat).reshape(queries.shape)
        return self.mlp(self.deformable(queries, queries + positions, references, tokens, cells))
