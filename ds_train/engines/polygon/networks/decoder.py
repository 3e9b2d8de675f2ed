"""The transformer that writes a tile's corners, with a key/value cache for decoding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.polygon.config import Model
from ds_train.engines.polygon.sequences import Coding

# Asking whether all tiles have ended makes the host wait for a GPU.
_STEPS_PER_CHECK = 4


class CornerDecoder(nn.Module):
    """An autoregressive transformer over corner tokens, which attends to the image's patches."""

    def __init__(self, config: Model, coding: Coding, patches: int) -> None:
        super().__init__()
        self.coding = coding
        self.embedding = nn.Embedding(coding.vocabulary, config.width)
        self.token_positions = _PositionEmbedding(2 * coding.slots + 1, config)
        self.patch_positions = _PositionEmbedding(patches, config)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.output = nn.Linear(config.width, coding.vocabulary)

    def forward(self, tokens: Tensor, features: Tensor) -> Tensor:
        """Run the layers with teacher forcing.

        Args:
            tokens: [batch, length].
            features: [batch, patches, width], from the encoder.

        Returns:
            [batch, length, width], which `self.output` turns into logits. The outputs at padding matter too,
            because they stand for the unused slots.
        """
        hidden = self.token_positions(self.embedding(tokens))
        features = self.patch_positions(features)
        mask = (tokens != self.coding.pad)[:, None, None].expand(-1, 1, tokens.shape[1], -1).tril()
        for layer in self.layers:
            hidden = layer(hidden, mask, features)
        return hidden

    def generate(self, features: Tensor) -> Tensor:
        """Decode greedily from features [batch, patches, width].

        Returns:
            Tokens [batch, 2·slots + 2] as in training: the start, whole corners, the end, and padding.
        """
        coding = self.coding
        tokens = torch.full((len(features), 2 * coding.slots + 2), coding.pad, device=features.device)
        tokens[:, 0] = coding.start
        for position, logits in enumerate(self.steps(tokens[:, : 2 * coding.slots], features), 1):
            tokens[:, position] = logits.argmax(dim=-1)
            if (
                position % _STEPS_PER_CHECK == 0
                and (tokens[:, 1 : position + 1] >= coding.size).any(dim=1).all()
            ):
                break
        # The end token follows the last whole corner before the first token that is no coordinate.
        end = (tokens[:, 1:] < coding.size).cumprod(dim=1).sum(dim=1, keepdim=True) // 2 * 2 + 1
        is_after_end = torch.arange(tokens.shape[1], device=tokens.device) > end
        return tokens.masked_fill(is_after_end, coding.pad).scatter(1, end, coding.end)

    def steps(self, tokens: Tensor, features: Tensor) -> Iterator[Tensor]:
        """Yield the logits [batch, vocabulary] after each of `tokens` [batch, length].

        A token is read only when its logits are asked for, so the caller may fill in `tokens` as it goes.
        """
        features = self.patch_positions(features)
        layers = [_CachedLayer(layer, features, tokens.shape[1]) for layer in self.layers]
        for position in range(tokens.shape[1]):
            hidden = self.embedding(tokens[:, position]) + self.token_positions.table[0, position]
            for layer in layers:
                hidden = layer.step(hidden, position)
            yield self.output(hidden)


class _PositionEmbedding(nn.Module):
    """Learned position embeddings, with dropout."""

    def __init__(self, length: int, config: Model) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(1, length, config.width))
        self.dropout = nn.Dropout(config.dropout / 2)

    def forward(self, hidden: Tensor) -> Tensor:
        """Add the embeddings to [batch, length, width]."""
        return self.dropout(hidden + self.table[:, : hidden.shape[1]])


class DecoderLayer(nn.Module):
    """Self-attention, cross-attention to the image and an MLP, each followed by a LayerNorm."""

    def __init__(self, config: Model) -> None:
        super().__init__()
        self.attention = _Attention(config)
        self.cross = _Attention(config)
        self.linear1 = nn.Linear(config.width, config.mlp)
        self.linear2 = nn.Linear(config.mlp, config.width)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(config.width) for _ in range(3))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, mask: Tensor, features: Tensor) -> Tensor:
        """Transform `hidden` [batch, length, width].

        Args:
            mask: Boolean [batch, 1, length, length], true where a token may attend to another.
            features: [batch, patches, width].
        """
        hidden = self.norm1(hidden + self.dropout(self.attention(hidden, hidden, mask)))
        hidden = self.norm2(hidden + self.dropout(self.cross(hidden, features)))
        return self.norm3(hidden + self.dropout(self.linear2(self.dropout(self.linear1(hidden).relu()))))


class _Attention(nn.Module):
    """Multi-head attention, whose keys and values can be computed apart for caching."""

    def __init__(self, config: Model) -> None:
        super().__init__()
        self.heads = config.heads
        self.dropout = config.dropout
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(config.width, config.width) for _ in range(4)
        )

    def keys_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Project [batch, length, width] to keys and values [batch, heads, length, channels]."""
        return self._split_heads(self.k_proj(source)), self._split_heads(self.v_proj(source))

    def forward(self, hidden: Tensor, source: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend from `hidden` to `source`, each [batch, its own length, width]."""
        queries = self._split_heads(self.q_proj(hidden))
        dropout = self.dropout if self.training else 0.0
        attended = functional.scaled_dot_product_attention(queries, *self.keys_values(source), mask, dropout)
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    def _split_heads(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class _CachedLayer:
    """Runs a `DecoderLayer` on one token at a time, with a key/value cache.

    On a single token, a module call costs as much as its arithmetic, so this calls plain functions.
    """

    def __init__(self, layer: Any, features: Tensor, length: int) -> None:
        self.qkv = _as_function(layer.attention.q_proj, layer.attention.k_proj, layer.attention.v_proj)
        self.self_out = _as_function(layer.attention.o_proj)
        self.cross_query = _as_function(layer.cross.q_proj)
        self.cross_out = _as_function(layer.cross.o_proj)
        self.linear1 = _as_function(layer.linear1)
        self.linear2 = _as_function(layer.linear2)
        self.norm1, self.norm2, self.norm3 = (
            partial(
                functional.layer_norm,
                normalized_shape=norm.normalized_shape,
                weight=norm.weight,
                bias=norm.bias,
            )
            for norm in (layer.norm1, layer.norm2, layer.norm3)
        )
        self.image_keys_values = [part.contiguous() for part in layer.cross.keys_values(features)]
        batch, heads, _, channels = self.image_keys_values[0].shape
        self.cache = features.new_empty(batch, 2, heads, length, channels)  # Keys and values.

    def step(self, hidden: Tensor, position: int) -> Tensor:
        """Transform the token at `position`, [batch, width], and add it to the cache."""
        batch, _, heads, _, channels = self.cache.shape
        qkv = self.qkv(hidden).view(batch, 3, heads, channels)
        self.cache[:, :, :, position] = qkv[:, 1:]
        keys, values = self.cache[:, :, :, : position + 1].unbind(1)
        attended = functional.scaled_dot_product_attention(qkv[:, 0, :, None], keys, values)
        hidden = self.norm1(hidden + self.self_out(attended.reshape_as(hidden)))
        query = self.cross_query(hidden).view(batch, heads, 1, channels)
        attended = functional.scaled_dot_product_attention(query, *self.image_keys_values)
        hidden = self.norm2(hidden + self.cross_out(attended.reshape_as(hidden)))
        return self.norm3(hidden + self.linear2(self.linear1(hidden).relu_()))


def _as_function(*layers: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Turn linear layers into one matrix product, which gives their outputs side by side."""
    weight = torch.cat([layer.weight for layer in layers])
    return partial(torch.addmm, torch.cat([layer.bias for layer in layers]), mat2=weight.T)
