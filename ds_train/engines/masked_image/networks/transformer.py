"""The generator's transformer blocks, which are conditioned on the class by adaptive layer norm (AdaLN)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.masked_image.config import HEAD_WIDTH
from ds_train.toolkit.attention import Segments, attend_within_segments


def modulate(tokens: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Layer-normalise tokens [batch, positions, width], then scale and shift them by [batch, 1, width]."""
    return torch.addcmul(shift, functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6), 1 + scale)


def _keep(tokens: Tensor, positions: Tensor | None) -> Tensor:
    """Select `positions` [batch, count] from tokens [batch, positions, width]. None selects them all."""
    if positions is None:
        return tokens
    # take_along_dim would be compiled anew for each batch size.
    return tokens.gather(1, positions[..., None].expand(-1, -1, tokens.shape[-1]))


class Attention(nn.Module):
    """Self-attention within each scale, on unit-length queries and keys with a learned temperature."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Parameter(torch.empty(3 * width, width))
        self.query_bias = nn.Parameter(torch.empty(width))
        self.value_bias = nn.Parameter(torch.empty(width))
        self.log_sharpness = nn.Parameter(torch.empty(width // HEAD_WIDTH))
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, scales: Segments, kept: Tensor | None) -> Tensor:
        """Attend within each scale. Shapes are as in `Block`."""
        mixed = attend_within_segments(*self.project(tokens), scales, scale=1.0)
        return self.out(_keep(mixed.flatten(2), kept))

    def project(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, each as [batch, positions, heads, channels]."""
        bias = torch.cat([self.query_bias, torch.zeros_like(self.query_bias), self.value_bias])
        query, key, value = (
            functional.linear(tokens, self.qkv, bias).unflatten(2, (3, -1, HEAD_WIDTH)).unbind(2)
        )
        sharpness = self.log_sharpness.clamp(max=math.log(100)).exp()[:, None]
        return functional.normalize(query, dim=-1) * sharpness, functional.normalize(key, dim=-1), value


class Block(nn.Module):
    """Attention and an MLP, whose norms and residual gates depend on the class."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.modulation = nn.Linear(width, 6 * width)
        self.attention = Attention(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor, modulation: Tensor, scales: Segments, kept: Tensor | None) -> Tensor:
        """Transform a sequence of one or more scales.

        Args:
            tokens: [batch, positions, width].
            modulation: [batch, 1, 6·width], the output of `self.modulation` for each sample's class.
            scales: Where each scale lies.
            kept: [batch, count]. If given, only these positions go on past attention.

        Returns:
            [batch, positions or count, width].
        """
        gate1, gate2, scale1, scale2, shift1, shift2 = modulation.chunk(6, dim=-1)
        attended = self.attention(modulate(tokens, scale1, shift1), scales, kept)
        tokens = torch.addcmul(_keep(tokens, kept), gate1, attended)
        return torch.addcmul(tokens, gate2, self.mlp(modulate(tokens, scale2, shift2)))

    def with_drop_path(self, modulation: Tensor) -> Tensor:
        """Apply stochastic depth, by zeroing each of a modulation's two gates for some of the samples.

        It stays out of `forward`, where each block's own rate would need a compiled graph of its own.
        """
        if not (self.training and self.drop_path):
            return modulation.clone()  # So would a view.
        gate1, gate2, *others = modulation.chunk(6, dim=-1)
        gates = [
            gate * (torch.rand(len(gate), 1, 1, device=gate.device) >= self.drop_path) / (1 - self.drop_path)
            for gate in (gate1, gate2)
        ]
        return torch.cat([*gates, *others], dim=-1)


class Head(nn.Module):
    """Projects tokens to logits over the codebook, after a norm that depends on the class."""

    def __init__(self, width: int, codes: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, codes)

    def forward(self, tokens: Tensor, modulation: Tensor) -> Tensor:
        """Map tokens [batch, positions, width] and a modulation [batch, 1, 2·width] to fp32 logits."""
        return self.out(modulate(tokens, *modulation.chunk(2, dim=-1))).float()


class Branch(nn.Module):
    """The last blocks and the head, of which next-scale and masked prediction each have their own."""

    def __init__(self, width: int, drop_paths: Sequence[float], codes: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, rate) for rate in drop_paths)
        self.head = Head(width, codes)
