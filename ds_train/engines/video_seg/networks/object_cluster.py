"""The object cluster: one vector for each query, from its outputs in all of a clip's frames."""

import torch
from torch import Tensor, nn

from ds_train.engines.video_seg.config import Model
from ds_train.engines.video_seg.networks.layers import attention_block, mlp_block


class ObjectCluster(nn.Module):
    """A transformer that encodes all frames' queries together, and decodes them from the sentence."""

    def __init__(self, config: Model) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(_EncoderLayer(config) for _ in range(config.layers))
        self.decoder = nn.ModuleList(_DecoderLayer(config) for _ in range(config.layers))
        self.query_positions = nn.Parameter(torch.empty(config.queries, config.width))
        self.key_positions = nn.Parameter(torch.empty(config.queries, config.width))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, outputs: Tensor, sentences: Tensor) -> Tensor:
        """Summarise each query over a clip.

        Args:
            outputs: [layers, clips, frames, queries, width], from the frame decoder.
            sentences: [clips, width].

        Returns:
            [layers, clips, queries, width].
        """
        layers, clips, frames, queries, _ = outputs.shape
        values = outputs.flatten(0, 1).flatten(1, 2)
        for layer in self.encoder:
            values = layer(values)
        keys = values + self.key_positions.repeat(frames, 1)
        objects = sentences[:, None].repeat(layers, queries, 1)
        positions = self.query_positions.repeat(layers * clips, 1, 1)
        for layer in self.decoder:
            objects = layer(objects, positions, keys, values)
        return self.norm(objects).unflatten(0, (layers, clips))


class _EncoderLayer(nn.Module):
    """Self-attention, then an MLP."""

    def __init__(self, config: Model) -> None:
        super().__init__()
        self.attention = attention_block(config)
        self.mlp = mlp_block(config)

    def forward(self, hidden: Tensor) -> Tensor:
        """Transform [batch, frames × queries, width], keeping its shape."""
        return self.mlp(self.attention(hidden, hidden, hidden, hidden))


class _DecoderLayer(nn.Module):
    """Cross-attention, self-attention, then an MLP."""

    def __init__(self, config: Model) -> None:
        super().__init__()
        self.cross = attention_block(config)
        self.attention = attention_block(config)
        self.mlp = mlp_block(config)

    def forward(self, objects: Tensor, positions: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Update `objects`, [batch, queries, width], from the [batch, frames × queries, width] values."""
        objects = self.cross(objects, objects + positions, keys, values)
        positioned = objects + positions
        return self.mlp(self.attention(objects, positioned, positioned, objects))
