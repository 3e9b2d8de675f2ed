"""First values with which a small model learns from scratch to see more than colours.

With BERT's first values, positions are 2% of a token, attention averages over its whole window, and a patch
is little but its mean colour. Nothing that depends on a place or an edge then has a gradient to start from.
"""

import math

import torch
from torch import Tensor

from ds_train.toolkit.models.swin_windows import WINDOW

_POSITIONS = ("video.class_token", "video.cell_embedding", "video.frame_embedding")
_BRANCH_ENDS = ("attn.proj.weight", "mlp.fc2.weight", "output.dense.weight")
# The deviation of a patch filter's cosine terms, by the sum of their two frequencies.
_GAINS = (0.09, 0.18, 0.225, 0.075, 0.0, 0.0, 0.0)


def adjust(name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """Change, in place, a parameter that has its usual first value."""
    if name in _POSITIONS:
        tensor.normal_(generator=generator)
    elif name.endswith(_BRANCH_ENDS):
        tensor.mul_(0.2)  # Each layer begins close to the identity.
    elif name.endswith("relative_position_bias_table"):
        tensor.copy_(_local_bias(tensor.shape[1]))
    elif name.endswith("patch_embed.proj.weight"):
        tensor.copy_(_edge_filters(tensor.shape, generator))


def _local_bias(heads: int) -> Tensor:
    """Make a table, [offsets, heads], that falls with distance, half as steeply for every second head."""
    time, row, column = torch.meshgrid(*(torch.arange(1 - size, size) for size in WINDOW), indexing="ij")
    distance = ((2 * time) ** 2 + row**2 + column**2).sqrt()
    return -distance.flatten()[:, None] * 1.5 / 2 ** (torch.arange(heads) % 2)


def _edge_filters(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Draw smooth filters, [width, colours, frames, side, side], whose edges are alike in every colour."""
    steps = torch.arange(shape[-1])
    cosines = torch.nn.functional.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / len(steps)))
    frequency = steps[:, None] + steps
    terms = torch.randn(shape, generator=generator)
    terms = torch.where(frequency > 0, terms[:, :1] + 0.3 * terms, terms)
    return cosines.T @ (terms * torch.tensor(_GAINS)[frequency]) @ cosines
