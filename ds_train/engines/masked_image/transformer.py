"""The generator: shared blocks, then a next-scale branch and, after phase 2, a masked one."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.masked_image.config import HEAD_WIDTH, Model
from ds_train.engines.masked_image.scales import Scales

# What the class makes of each block and head. It is the same in every pass of a sample.
Modulations = dict[nn.Module, Tensor]


def modulate(tokens: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6), 1 + scale)


def _pick(tokens: Tensor, positions: Tensor | None) -> Tensor:
    return tokens if positions is None else tokens.take_along_dim(positions[..., None], dim=1)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Parameter(torch.empty(3 * width, width))
        self.query_bias, self.value_bias = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(width))
        self.log_sharpness = nn.Parameter(torch.empty(width // HEAD_WIDTH))
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, sizes: Sequence[int], wanted: Tensor | None) -> Tensor:
        """A token sees only its own scale, so each is a small call of its own, without a mask."""
        by_scale = (
            [piece.transpose(1, 2) for piece in part.split(sizes, 1)] for part in self.project(tokens)
        )
        mixed = [
            functional.scaled_dot_product_attention(query, key, value, scale=1.0).transpose(1, 2)
            for query, key, value in zip(*by_scale, strict=True)
        ]
        return self.out(_pick(torch.cat(mixed, dim=1).flatten(2), wanted))

    def project(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as [batch, position, head, channel]."""
        bias = torch.cat([self.query_bias, torch.zeros_like(self.query_bias), self.value_bias])
        query, key, value = (
            functional.linear(tokens, self.qkv, bias).unflatten(2, (3, -1, HEAD_WIDTH)).unbind(2)
        )
        sharpness = self.log_sharpness.clamp(max=math.log(100)).exp()[:, None]
        return functional.normalize(query, dim=-1) * sharpness, functional.normalize(key, dim=-1), value


class Block(nn.Module):
    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.modulation = nn.Linear(width, 6 * width)
        self.attention = Attention(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(
        self, tokens: Tensor, modulation: Tensor, sizes: Sequence[int], wanted: Tensor | None
    ) -> Tensor:
        """With `wanted`, only those positions go on past attention."""
        gate1, gate2, scale1, scale2, shift1, shift2 = modulation.chunk(6, dim=-1)
        attended = self.attention(modulate(tokens, scale1, shift1), sizes, wanted)
        tokens = torch.addcmul(_pick(tokens, wanted), self._dropped(gate1), attended)
        return torch.addcmul(tokens, self._dropped(gate2), self.mlp(modulate(tokens, scale2, shift2)))

    def _dropped(self, gate: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return gate
        return (
            gate * (torch.rand(len(gate), 1, 1, device=gate.device) >= self.drop_path) / (1 - self.drop_path)
        )


class Head(nn.Module):
    def __init__(self, width: int, codes: int) -> None:
        super().__init__()
        self.modulation, self.out = nn.Linear(width, 2 * width), nn.Linear(width, codes)

    def forward(self, tokens: Tensor, modulation: Tensor) -> Tensor:
        return self.out(modulate(tokens, *modulation.chunk(2, dim=-1))).float()


class Branch(nn.Module):
    def __init__(self, width: int, drop_paths: Sequence[float], codes: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, rate) for rate in drop_paths)
        self.head = Head(width, codes)


class Generator(nn.Module):
    """The last row of the class table means no class."""

    def __init__(
        self, config: Model, scales: Scales, classes: int, codes: int, channels: int, masked: bool
    ) -> None:
        super().__init__()
        width, shared, self.scales = config.width, config.depth - config.branch_blocks, scales
        deepest = 0.1 * config.depth / 24 if config.drop_path is None else config.drop_path
        drop_paths = [deepest * at / max(1, config.depth - 1) for at in range(config.depth)]
        self.classes, self.latent = nn.Embedding(classes + 1, width), nn.Linear(channels, width)
        self.start = nn.Parameter(torch.empty(width))
        self.positions = nn.Parameter(torch.empty(scales.length, width))
        self.levels = nn.Parameter(torch.empty(len(scales), width))
        self.shared = nn.ModuleList(Block(width, rate) for rate in drop_paths[:shared])
        self.next_scale = Branch(width, drop_paths[shared:], codes)
        self.requires_grad_(not masked)
        self.masked = Branch(width, drop_paths[shared:], codes) if masked else None
        self.mask_vector = nn.Parameter(torch.empty(width)) if masked else None

    def forward(
        self, labels: Tensor, coarser: Tensor, own: Tensor | None = None, hidden: Tensor | None = None
    ) -> Tensor:
        """Logits for every position or, from the masked branch, for the `hidden` ones.

        `coarser` and `own` have no entry for position 0, which the masked branch does without.
        """
        condition, later = self.classes(labels), range(1, len(self.scales))
        if own is None or hidden is None:
            tokens = torch.cat([self.embed_first(condition), self.embed(coarser, later)], dim=1)
            modulations = self.modulations(condition, self.next_scale)
            return self.logits(self.next_scale, tokens, modulations, self.scales.sizes)
        assert self.masked is not None
        tokens = self.embed_masked(coarser, own, hidden - 1, later)
        modulations = self.modulations(condition, self.masked)
        return self.logits(self.masked, tokens, modulations, self.scales.sizes[1:], hidden - 1)

    def modulations(self, condition: Tensor, branch: Branch, with_shared: bool = True) -> Modulations:
        active = functional.silu(condition)[:, None]
        users = [*(self.shared if with_shared else ()), *branch.blocks, branch.head]
        return {user: user.get_submodule("modulation")(active) for user in users}

    def embed_first(self, condition: Tensor) -> Tensor:
        return (condition + self.start)[:, None] + self._places(range(1))

    def embed(self, latent: Tensor, scales: range) -> Tensor:
        return self.latent(latent.to(self.start.dtype)) + self._places(scales)

    def embed_masked(self, coarser: Tensor, own: Tensor, hidden: Tensor, scales: range) -> Tensor:
        assert self.mask_vector is not None
        is_hidden = hidden_flags(hidden, own.shape[1])[..., None]
        return self.embed(coarser + own.masked_fill(is_hidden, 0), scales) + is_hidden * self.mask_vector

    def _places(self, scales: range) -> Tensor:
        return torch.cat([self.positions[self.scales.spans[at]] + self.levels[at] for at in scales])

    def logits(
        self,
        branch: Branch,
        tokens: Tensor,
        modulations: Modulations,
        sizes: Sequence[int],
        wanted: Tensor | None = None,
    ) -> Tensor:
        """`modulations` may have more rows than `tokens`, for the half of a batch that guidance adds."""
        count = len(tokens)
        for block in (*self.shared, *branch.blocks):
            tokens = block(
                tokens, modulations[block][:count], sizes, wanted if block is branch.blocks[-1] else None
            )
        return branch.head(tokens, modulations[branch.head][:count])

    def blocks(self) -> Iterator[nn.Module]:
        return (module for module in self.modules() if isinstance(module, Block))


def hidden_flags(hidden: Tensor, length: int) -> Tensor:
    """Positions, as [batch, count], to flags, as [batch, length]."""
    return hidden.new_zeros(len(hidden), length, dtype=torch.bool).scatter_(1, hidden, True)


def initialize(config: Model, name: str, tensor: Tensor, generator: torch.Generator) -> None:
    if name.endswith(("bias", "log_sharpness")):
        tensor.fill_(0.0 if name.endswith("bias") else math.log(4))
        return
    tensor.normal_(0.0, (3 * config.width) ** -0.5, generator=generator)
    if name.endswith("head.out.weight"):
        tensor *= 0.02
    elif name.endswith(("attention.out.weight", "mlp.2.weight")):
        tensor *= (2 * config.depth) ** -0.5
    elif name.endswith("modulation.weight"):
        gates = 0 if ".head." in name else 2 * config.width
        tensor[:gates] *= config.gate_init
        tensor[gates:] *= 0.5
