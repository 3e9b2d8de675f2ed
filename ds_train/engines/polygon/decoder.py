"""The transformer that writes a tile's corners, with a key/value cache for decoding."""

import math
from collections.abc import Iterator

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
        layers = [module for module in self.layers if isinstance(module, Layer)]
        seen = [layer.cross.keys_values(features) for layer in layers]
        seen = [(keys.contiguous(), values.contiguous()) for keys, values in seen]
        count, heads, _, channels = seen[0][0].shape
        cache = features.new_empty(len(layers), 2, count, heads, tokens.shape[1], channels)
        for at in range(tokens.shape[1]):
            hidden = self.token_positions(self.embedding(tokens[:, at, None]), at)
            for layer, (keys, values), picture in zip(layers, cache[..., : at + 1, :], seen, strict=True):
                keys[:, :, at:], values[:, :, at:] = layer.attention.keys_values(hidden)
                hidden = layer.attend(hidden, (keys, values), None, picture)
            yield self.output(hidden[:, 0])


class _Positions(nn.Module):
    def __init__(self, length: int, config: Model) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(1, length, config.width))
        self.dropout = nn.Dropout(config.dropout / 2)

    def forward(self, hidden: Tensor, first: int = 0) -> Tensor:
        return self.dropout(hidden + self.table[:, first : first + hidden.shape[1]])


class _Linear(nn.Linear):
    """A CPU may leave a single token's product to one core, but shares out a batch of its parts."""

    def forward(self, hidden: Tensor) -> Tensor:
        parts = math.gcd(self.out_features, torch.get_num_threads())
        if hidden.shape[1] > 1 or parts == 1 or not hidden.is_cpu:
            return super().forward(hidden)
        weights, biases = self.weight.view(parts, -1, self.in_features), self.bias.view(parts, -1, 1)
        products = torch.baddbmm(biases, weights, hidden[:, 0].T.expand(parts, -1, -1))
        return products.view(-1, 1, len(hidden)).permute(2, 1, 0).contiguous()


class Layer(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.attention, self.cross = _Attention(config), _Attention(config)
        self.linear1, self.linear2 = _Linear(config.width, config.mlp), _Linear(config.mlp, config.width)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(config.width) for _ in range(3))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, allowed: Tensor, features: Tensor) -> Tensor:
        return self.attend(
            hidden, self.attention.keys_values(hidden), allowed, self.cross.keys_values(features)
        )

    def attend(self, hidden: Tensor, own: KeysValues, allowed: Tensor | None, picture: KeysValues) -> Tensor:
        hidden = self.norm1(hidden + self.dropout(self.attention(hidden, own, allowed)))
        hidden = self.norm2(hidden + self.dropout(self.cross(hidden, picture)))
        return self.norm3(hidden + self.dropout(self.linear2(self.dropout(self.linear1(hidden).relu()))))


class _Attention(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, config.dropout
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            _Linear(config.width, config.width) for _ in "qkvo"
        )

    def keys_values(self, source: Tensor) -> KeysValues:
        return self._by_head(self.k_proj(source)), self._by_head(self.v_proj(source))

    def forward(self, hidden: Tensor, source: KeysValues, allowed: Tensor | None = None) -> Tensor:
        queries, dropout = self._by_head(self.q_proj(hidden)), self.dropout * self.training
        attended = functional.scaled_dot_product_attention(queries, *source, allowed, dropout)
        return self.o_proj(attended.transpose(1, 2).flatten(2))

    def _by_head(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(-1, (self.heads, -1)).transpose(1, 2)
