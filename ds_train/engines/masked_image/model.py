"""The generator: shared blocks, then a next-scale branch and, after the masked phase, a masked one."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.masked_image.config import Model
from ds_train.engines.masked_image.networks.transformer import Block, Branch
from ds_train.engines.masked_image.scales import Scales
from ds_train.toolkit.attention import segments_of

# The AdaLN parameters of each block and head. They depend on the class alone, so sampling computes them once.
Modulations = dict[nn.Module, Tensor]


class Generator(nn.Module):
    """A class-conditional transformer that predicts each scale's tokens from the coarser scales.

    Args:
        classes: The number of classes. The class table has one more row, which means "no class".
        codes: The size of the tokenizer's codebook.
        channels: The width of the tokenizer's latent.
        masked: Whether to add the masked branch, and freeze everything else.
    """

    def __init__(
        self, config: Model, scales: Scales, classes: int, codes: int, channels: int, *, masked: bool
    ) -> None:
        super().__init__()
        self.scales = scales
        width = config.width
        shared = config.depth - config.branch_blocks
        last_drop_path = 0.1 * config.depth / 24 if config.drop_path is None else config.drop_path
        drop_paths = [last_drop_path * index / max(1, config.depth - 1) for index in range(config.depth)]
        self.classes = nn.Embedding(classes + 1, width)
        self.latent = nn.Linear(channels, width)
        self.start = nn.Parameter(torch.empty(width))
        self.positions = nn.Parameter(torch.empty(scales.length, width))
        self.levels = nn.Parameter(torch.empty(len(scales), width))
        self.shared = nn.ModuleList(Block(width, rate) for rate in drop_paths[:shared])
        self.next_scale = Branch(width, drop_paths[shared:], codes)
        self.requires_grad_(not masked)  # The masked phase trains only what follows.
        self.masked = Branch(width, drop_paths[shared:], codes) if masked else None
        self.mask_vector = nn.Parameter(torch.empty(width)) if masked else None

    def forward(
        self, labels: Tensor, coarser: Tensor, own: Tensor | None = None, hidden: Tensor | None = None
    ) -> Tensor:
        """Predict every token or, given `own` and `hidden`, the hidden ones with the masked branch.

        Args:
            labels: [batch], rows of the class table.
            coarser: [batch, positions − 1, channels], from `Quantizer.coarser_inputs`.
            own: The same shape, from `Quantizer.own_inputs`.
            hidden: [batch, count], the positions to predict. Position 0 is never among them.

        Returns:
            fp32 logits [batch, positions or count, codes].
        """
        condition = self.classes(labels)
        later_scales = range(1, len(self.scales))
        if own is None or hidden is None:
            tokens = torch.cat([self.embed_first(condition), self.embed(coarser, later_scales)], dim=1)
            modulations = self.modulations(condition, self.next_scale)
            return self.logits(self.next_scale, tokens, modulations, self.scales.sizes)
        assert self.masked is not None
        tokens = self.embed_masked(coarser, own, hidden - 1, later_scales)
        modulations = self.modulations(condition, self.masked)
        return self.logits(self.masked, tokens, modulations, self.scales.sizes[1:], hidden - 1)

    def modulations(self, condition: Tensor, branch: Branch, *, with_shared: bool = True) -> Modulations:
        """Compute a branch's AdaLN parameters from class embeddings [batch, width]."""
        activated = functional.silu(condition)[:, None]
        modules = [*(self.shared if with_shared else ()), *branch.blocks, branch.head]
        return {module: module.get_submodule("modulation")(activated) for module in modules}

    def embed_first(self, condition: Tensor) -> Tensor:
        """Make the input at position 0, [batch, 1, width], from class embeddings [batch, width]."""
        return (condition + self.start)[:, None] + self._position_embeddings(range(1))

    def embed(self, latent: Tensor, scales: range) -> Tensor:
        """Embed the latent [batch, positions, channels] of these scales as [batch, positions, width]."""
        return self.latent(latent.to(self.start.dtype)) + self._position_embeddings(scales)

    def embed_masked(self, coarser: Tensor, own: Tensor, hidden: Tensor, scales: range) -> Tensor:
        """Embed the masked branch's input: `coarser`, plus `own` or the mask vector.

        `hidden` counts positions from the start of `scales`.
        """
        assert self.mask_vector is not None
        is_hidden = hidden_flags(hidden, own.shape[1])[..., None]
        return self.embed(coarser + own.masked_fill(is_hidden, 0), scales) + is_hidden * self.mask_vector

    def _position_embeddings(self, scales: range) -> Tensor:
        return torch.cat([self.positions[self.scales.spans[index]] + self.levels[index] for index in scales])

    def logits(
        self,
        branch: Branch,
        tokens: Tensor,
        modulations: Modulations,
        sizes: Sequence[int],
        kept: Tensor | None = None,
    ) -> Tensor:
        """Run embedded tokens through the shared blocks and a branch.

        Args:
            tokens: [batch, positions, width].
            modulations: May have more rows than `tokens`, for the half of a batch that guidance adds.
            sizes: The number of positions in each scale of `tokens`.
            kept: [batch, count], the only positions whose logits are needed.

        Returns:
            fp32 logits [batch, positions or count, codes].
        """
        count = len(tokens)
        scales = segments_of(sizes, count, tokens.device)
        blocks: list[Any] = [*self.shared, *branch.blocks]
        for block in blocks:
            modulation = block.with_drop_path(modulations[block][:count])
            tokens = block(tokens, modulation, scales, kept if block is blocks[-1] else None)
        return branch.head(tokens, modulations[branch.head][:count])

    def blocks(self) -> Iterator[nn.Module]:
        """Yield the modules that are recomputed or compiled one at a time."""
        return (module for module in self.modules() if isinstance(module, Block))


def hidden_flags(hidden: Tensor, length: int) -> Tensor:
    """Turn positions [batch, count] into a boolean mask [batch, length]."""
    return hidden.new_zeros(len(hidden), length, dtype=torch.bool).scatter_(1, hidden, True)


def initialize_generator(config: Model, name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """Fill one of the generator's parameters with its first values, in place."""
    if name.endswith(("bias", "log_sharpness")):
        tensor.fill_(0.0 if name.endswith("bias") else math.log(4))
        return
    tensor.normal_(0.0, (3 * config.width) ** -0.5, generator=generator)
    if name.endswith("head.out.weight"):
        tensor *= 0.02
    elif name.endswith(("attention.out.weight", "mlp.2.weight")):
        tensor *= (2 * config.depth) ** -0.5
    elif name.endswith("modulation.weight"):
        gate_rows = 0 if ".head." in name else 2 * config.width
        tensor[:gate_rows] *= config.gate_init
        tensor[gate_rows:] *= 0.5
