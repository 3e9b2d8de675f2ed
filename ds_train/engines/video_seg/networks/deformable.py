"""Deformable DETR (Zhu et al., arXiv 2010.04159) on each frame. Tensors are [clips, frames, tokens, width].

transformers' layers would sample in the model's own precision, and wait for the device in each encoder layer.
"""

import math

import torch
from torch import Tensor, nn

from ds_train.engines.video_seg.config import Model
from ds_train.engines.video_seg.networks.feature_levels import Cells
from ds_train.engines.video_seg.networks.layers import Residual, attention_block, mlp_block
from ds_train.engines.video_seg.networks.sampling import weighted_samples

LEVELS = 4
# How many points each head samples in each level.
POINTS = 4


class DeformableAttention(nn.Module):
    """Attention that samples a few learned points around each query's reference, in every level."""

    def __init__(self, config: Model) -> None:
        super().__init__()
        self.heads = config.heads
        width = config.width
        self.sampling_offsets = nn.Linear(width, self.heads * LEVELS * POINTS * 2)
        self.attention_weights = nn.Linear(width, self.heads * LEVELS * POINTS)
        self.value_proj = nn.Linear(width, width)
        self.output_proj = nn.Linear(width, width)

    def forward(self, queries: Tensor, references: Tensor, tokens: Tensor, cells: Cells) -> Tensor:
        """Sample each frame's features for its queries.

        Args:
            queries: [clips, frames, queries, width].
            references: [..., queries, 2] points or [..., queries, 4] boxes, as shares of the unpadded image.
            tokens: [clips, frames, cells, width].
            cells: Where the tokens lie.

        Returns:
            [clips, frames, queries, width].
        """
        offsets = self.sampling_offsets(queries).float().unflatten(-1, (self.heads, LEVELS, POINTS, 2))
        weights = self.attention_weights(queries).float().unflatten(-1, (self.heads, -1)).softmax(dim=-1)
        references = references[..., None, None, None, :]
        shares = cells.shares[:, None, None, None, :, None]
        if references.shape[-1] == 4:  # Offsets scale with a box, and are in cells around a point.
            steps = references[..., 2:] * shares / (2 * POINTS)
        else:
            steps = 1 / cells.levels[:, None, :2]
        values = self.value_proj(tokens) * cells.real[:, None, :, None]
        sampled = weighted_samples(
            values.flatten(0, 1).unflatten(-1, (self.heads, -1)),
            cells.levels,
            torch.addcmul(references[..., :2] * shares, offsets, steps).flatten(0, 1),
            weights.flatten(0, 1).unflatten(-1, (LEVELS, POINTS)),
        )
        return self.output_proj(sampled.reshape(queries.shape))


def first_offsets(heads: int) -> Tensor:
    """Return the offsets' first bias: each head looks in its own direction, one to four cells away."""
    angles = math.tau * torch.arange(heads) / heads
    directions = torch.stack([angles.cos(), angles.sin()], dim=-1)
    directions /= directions.abs().amax(dim=-1, keepdim=True)
    return (
        (directions[:, None, None] * torch.arange(1, POINTS + 1)[:, None]).repeat(1, LEVELS, 1, 1).flatten()
    )


class EncoderLayer(nn.Module):
    """Deformable self-attention, then an MLP."""

    def __init__(self, config: Model) -> None:
        super().__init__()
        self.deformable = Residual(config, DeformableAttention(config))
        self.mlp = mlp_block(config)

    def forward(self, tokens: Tensor, positions: Tensor, cells: Cells) -> Tensor:
        """Transform [clips, frames, cells, width] tokens, given [clips, 1, cells, width] positions."""
        return self.mlp(self.deformable(tokens, tokens + positions, cells.centres[:, None], tokens, cells))


class DecoderLayer(nn.Module):
    """Self-attention among a frame's queries, deformable attention to its tokens, then an MLP."""

    def __init__(self, config: Model) -> None:
        super().__init__()
        self.attention = attention_block(config)
        self.deformable = Residual(config, DeformableAttention(config))
        self.mlp = mlp_block(config)

    def forward(
        self, queries: Tensor, positions: Tensor, references: Tensor, tokens: Tensor, cells: Cells
    ) -> Tensor:
        """Update [clips, frames, queries, width] queries, given [queries, width] positions.

        The other arguments are those of `DeformableAttention.forward`.
        """
        flat = queries.flatten(0, 1)
        positioned = flat + positions
        queries = self.attention(flat, positioned, positioned, flat).reshape(queries.shape)
        return self.mlp(self.deformable(queries, queries + positions, references, tokens, cells))
