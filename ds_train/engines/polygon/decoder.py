"""The transformer that writes a tile's corners, with a key/value cache for decoding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.polygon.config import Model
from ds_train.engines.polygon.sequences import Coding

# Each is [tiles, heads, length, channels].
KeysValues = tuple[Tensor, Tensor]
# Asking whether all tiles have ended makes the host wait for a GPU.
_STEPS_PER_CHECK = 4


class CornerDecoder(nn.Module):
    def __init__(self, config: Model, coding: Coding, patches: int) -> None:
        super().__init__()
        self.coding = coding
        self.embedding = nn.Embedding(coding.vocabulary, config.width)
        self.token_positions = _Positions(2 * coding.slots + 1, config)
        self.patch_positions = _Positions(patches, config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.output = nn.Linear(config.width, coding.vocabulary)

    def forward(self, tokens: Tensor, features: Tensor) -> Tensor:
        """The last layer's outputs. Those at padding count too: they stand for the unused slots."""
        hidden, features = self.token_positions(self.embedding(tokens)), self.patch_positions(features)
        length = tokens.shape[1]
        allowed = (tokens != self.coding.pad)[:, None, None].expand(-1, 1, length, -1).tril()
        for layer in self.layers:
            hidden = layer(hidden, allowed, features)
        return hidden

    def generate(self, features: Tensor) -> Tensor:
        """Greedy sequences like those of training: whole corners, the end token and padding."""
        coding, count = self.coding, len(features)
        tokens = torch.full((count, 2 * coding.slots + 2), coding.pad, device=features.device)
        tokens[:, 0] = coding.start
        for at, logits in enumerate(self.steps(tokens[:, : 2 * coding.slots], features), 1):
            tokens[:, at] = logits.argmax(dim=-1)
            if at % _STEPS_PER_CHECK == 0 and (tokens[:, 1 : at + 1] >= coding.size).any(dim=1).all():
                break
        end = (tokens[:, 1:] < coding.size).cumprod(dim=1).sum(dim=1, keepdim=True) // 2 * 2 + 1
        beyond = torch.arange(tokens.shape[1], device=tokens.device) > end
        return tokens.masked_fill(beyond, coding.pad).scatter(1, end, coding.end)

    def steps(self, tokens: Tensor, features: Tensor) -> Iterator[Tensor]:
        """The logits after each token, which is read only when they are asked for."""
        features = self.patch_positions(features)
        layers = [_CachedLayer(one, features, tokens.shape[1]) for one in self.layers]
        for at in range(tokens.shape[1]):
            hidden = self.embedding(tokens[:, at]) + self.token_positions.table[0, at]
            for layer in layers:
                hidden = layer.step(hidden, at)
            yield self.output(hidden)


class _Positions(nn.Module):
    def __init__(self, length: int, config: Model) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(1, length, config.width))
        self.dropout = nn.Dropout(config.dropout / 2)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.dropout(hidden + self.table[:, : hidden.shape[1]])


class Layer(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.attention, self.cross = _Attention(config), _Attention(config)
        self.linear1, self.linear2 = nn.Linear(config.width, config.mlp), nn.Linear(config.mlp, config.width)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(config.width) for _ in range(3))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, allowed: Tensor, features: Tensor) -> Tensor:
        hidden = self.norm1(hidden + self.dropout(self.attention(hidden, hidden, allowed)))
        hidden = self.norm2(hidden + self.dropout(self.cross(hidden, features)))
        return self.norm3(hidden + self.dropout(self.linear2(self.dropout(self.linear1(hidden).relu()))))


class _Attention(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, config.dropout
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(config.width, config.width) for _ in "qkvo"
        )

    def keys_values(self, source: Tensor) -> KeysValues:
        return self._by_head(self.k_proj(source)), self._by_head(self.v_proj(source))

    def forward(self, hidden: Tensor, source: Tensor, allowed: Tensor | None = None) -> Tensor:
        queries, dropout = self._by_head(self.q_proj(hidden)), self.dropout * self.training
        attended = functional.scaled_dot_product_attention(
            queries, *self.keys_values(source), allowed, dropout
        )
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    def _by_head(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class _CachedLayer:
    """A layer for one token at a time. Calls cost as much as arithmetic there, so it makes few of them."""

    def __init__(self, layer: Any, features: Tensor, length: int) -> None:
        own, cross = layer.attention, layer.cross
        self.project, self.own_out = _joined(own.q_proj, own.k_proj, own.v_proj), _bare(own.o_proj)
        self.ask, self.cross_out = _bare(cross.q_proj), _bare(cross.o_proj)
        self.widen, self.narrow = _bare(layer.linear1), _bare(layer.linear2)
        self.norm1, self.norm2, self.norm3 = (
            partial(
                functional.layer_norm, normalized_shape=one.normalized_shape, weight=one.weight, bias=one.bias
            )
            for one in (layer.norm1, layer.norm2, layer.norm3)
        )
        self.picture = [one.contiguous() for one in cross.keys_values(features)]
        count, heads, _, channels = self.picture[0].shape
        self.by_head = (count, heads, 1, channels)
        # Keys and values.
        self.cache = features.new_empty(count, 2, heads, length, channels)

    def step(self, hidden: Tensor, at: int) -> Tensor:
        count, heads, _, channels = self.by_head
        projected = self.project(hidden).view(count, 3, heads, channels)
        self.cache[:, :, :, at] = projected[:, 1:]
        keys, values = self.cache[:, :, :, : at + 1].unbind(1)
        seen = functional.scaled_dot_product_attention(projected[:, 0, :, None], keys, values)
        hidden = self.norm1(hidden + self.own_out(seen.reshape_as(hidden)))
        seen = functional.scaled_dot_product_attention(self.ask(hidden).view(self.by_head), *self.picture)
        hidden = self.norm2(hidden + self.cross_out(seen.reshape_as(hidden)))
        return self.norm3(hidden + self.narrow(self.widen(hidden).relu_()))


def _bare(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    return partial(torch.addmm, layer.bias, mat2=layer.weight.T)


def _joined(*layers: nn.Linear) -> Callable[[Tensor], Tensor]:
    """One product that gives all of their outputs."""
    weight, bias = torch.cat([one.weight for one in layers]), torch.cat([one.bias for one in layers])
    return partial(torch.addmm, bias, mat2=weight.T)
