"""First values for the parameters that no file supplies."""

import math

import torch
from torch import Tensor, nn

# The tables that `model.smooth_start` fills with sinusoids, and the amplitude in each.
_COORDINATE_TABLES = {"decoder.embedding.weight": 0.5, "decoder.output.weight": 0.15}
_PATCH_TABLES = {"encoder.embeddings.position_embeddings": 0.2, "decoder.patch_positions.table": 1.0}


def initialize(name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """Fill a parameter with its first values, in place."""
    if name.endswith("bias"):
        tensor.zero_()
    elif tensor.ndim == 1:
        tensor.fill_(1.0)
    elif name.startswith("encoder.") or name.endswith("positions.table"):
        tensor.normal_(0.0, 0.02, generator=generator)
    else:
        nn.init.xavier_uniform_(tensor, generator=generator)


def make_smooth(name: str, tensor: Tensor) -> None:
    """Give neighbouring coordinates and patches similar embeddings, in place.

    Random embeddings take long to learn that similarity.
    """
    if name in _COORDINATE_TABLES:
        coordinates = tensor[:-3]
        coordinates.copy_(_sinusoids(*coordinates.shape) * _COORDINATE_TABLES[name])
    elif name in _PATCH_TABLES:
        side = math.isqrt(tensor.shape[1])
        width = tensor.shape[2]
        down = _sinusoids(side, width // 2)
        across = _sinusoids(side, width - width // 2)
        grid = torch.cat([down[:, None].expand(-1, side, -1), across.expand(side, -1, -1)], dim=-1)
        tensor[0, -side * side :] = grid.flatten(0, 1) * _PATCH_TABLES[name]
    # Beside the sinusoids, these would be too faint to tell a y from an x, or the start from the end.
    if name == "decoder.token_positions.table":
        tensor *= 15
    elif name == "decoder.embedding.weight":
        tensor[-3:] *= 3


def _sinusoids(length: int, channels: int) -> Tensor:
    """Return [length, channels] sines and cosines, with from half a period to eight along the length."""
    periods = 2 ** torch.linspace(-1, 3, (channels + 1) // 2)
    angles = math.tau * periods * (torch.arange(length)[:, None] + 0.5) / length
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :channels]
