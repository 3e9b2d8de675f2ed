"""Video Swin Transformer (Liu et al., arXiv 2106.13230). Parameter names match the published weights."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.toolkit.models.swin_sizes import SwinSize
from ds_train.toolkit.weight_files import StoredTensor

__all__ = ["VideoSwin", "from_published"]

# A length along each of frames, height and width.
Grid = tuple[int, ...]

WINDOW = (8, 7, 7)
PATCH = 4
_TABLE_ROWS = math.prod(2 * length - 1 for length in WINDOW)
# Added to the attention logits of tokens that must not see each other.
_MASKED = -100.0


class VideoSwin(nn.Module):
    """The Video Swin backbone: four stages of attention within shifted 3D windows.

    Args:
        size: One of `SWIN_SIZES`.
        drop_path: The last block's rate of stochastic depth. It rises linearly from 0 in the first.
        patch_frames: How many frames a patch spans.
        has_final_norm: Whether `forward` ends with a LayerNorm.
    """

    def __init__(
        self, size: SwinSize, drop_path: float = 0.2, patch_frames: int = 2, *, has_final_norm: bool = True
    ) -> None:
        super().__init__()
        self.patch_embed = PatchEmbedding(size.width, patch_frames)
        blocks = sum(size.blocks)
        rates = iter(drop_path * block / max(1, blocks - 1) for block in range(blocks))
        self.layers = nn.ModuleList(
            Stage(
                size.width * 2**stage, heads, list(islice(rates, depth)), merges=stage < len(size.blocks) - 1
            )
            for stage, (depth, heads) in enumerate(zip(size.blocks, size.heads, strict=True))
        )
        self.channels = size.width * 2 ** (len(size.blocks) - 1)
        self.norm = nn.LayerNorm(self.channels) if has_final_norm else nn.Identity()

    def forward(self, video: Tensor) -> Tensor:
        """Encode [batch, 3, frames, height, width] as [batch, frames, height/32, width/32, channels]."""
        features = self.patch_embed(video)
        for stage in self.layers:
            _, features = stage(features)
        return self.norm(features)

    def pyramid(self, video: Tensor) -> list[Tensor]:
        """Encode [batch, 3, frames, height, width] at strides 4, 8, 16 and 32.

        Returns:
            Each stage's output before its patch merging, as [batch, frames, rows, columns, channels].
        """
        features = self.patch_embed(video)
        outputs = []
        for stage in self.layers:
            output, features = stage(features)
            outputs.append(output)
        return outputs

    def blocks(self) -> Iterator[nn.Module]:
        """Yield the transformer blocks, for `Engine.blocks`."""
        return (module for module in self.modules() if isinstance(module, Block))


class PatchEmbedding(nn.Module):
    """Embeds the patches that start at every frame. Zero frames are appended to keep the frame count."""

    def __init__(self, width: int, frames: int) -> None:
        super().__init__()
        self.appended = frames - 1
        self.proj = nn.Conv3d(3, width, (frames, PATCH, PATCH), stride=(1, PATCH, PATCH))
        self.norm = nn.LayerNorm(width)

    def forward(self, video: Tensor) -> Tensor:
        """Embed [batch, 3, frames, height, width] as [batch, frames, height/4, width/4, channels]."""
        height, width = video.shape[-2:]
        video = functional.pad(video, (0, -width % PATCH, 0, -height % PATCH, 0, self.appended))
        return self.norm(self.proj(video).permute(0, 2, 3, 4, 1))


class Stage(nn.Module):
    """Blocks at one resolution, of which every second shifts its windows, and then a patch merging."""

    def __init__(self, width: int, heads: int, drop_rates: list[float], *, merges: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            Block(width, heads, shifted=index % 2 == 1, drop_rate=rate)
            for index, rate in enumerate(drop_rates)
        )
        self.downsample = PatchMerging(width) if merges else nn.Identity()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Transform [batch, frames, rows, columns, channels]. Return it before and after the merging."""
        for block in self.blocks:
            features = block(features)
        return features, self.downsample(features)


class PatchMerging(nn.Module):
    """Joins each 2×2 cells of a frame into one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Halve the rows and columns of [batch, frames, rows, columns, channels], and double its channels."""
        features = _pad_to_multiple(features, (1, 2, 2))
        pairs = features.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        # Neighbours are concatenated down each column first: (0,0), (1,0), (0,1), (1,1).
        return self.reduction(self.norm(pairs.permute(0, 1, 2, 4, 5, 3, 6).flatten(4)))


class Block(nn.Module):
    """A pre-norm transformer block with window attention."""

    def __init__(self, width: int, heads: int, *, shifted: bool, drop_rate: float) -> None:
        super().__init__()
        self.drop_rate = drop_rate
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads, shifted=shifted)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width)

    def forward(self, features: Tensor) -> Tensor:
        """Transform [batch, frames, rows, columns, channels], keeping its shape."""
        features = self._add(features, self.attn(self.norm1(features)))
        return self._add(features, self.mlp(self.norm2(features)))

    def _add(self, features: Tensor, branch: Tensor) -> Tensor:
        """Add a residual branch, which stochastic depth drops for some samples in training."""
        if not (self.training and self.drop_rate):
            return features + branch
        kept = torch.rand(len(branch), 1, 1, 1, 1, device=branch.device) >= self.drop_rate
        return torch.addcmul(features, branch, (kept / (1 - self.drop_rate)).to(branch.dtype))


class Mlp(nn.Module):
    """A block's feed-forward network."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, features: Tensor) -> Tensor:
        """Transform [..., channels], keeping its shape."""
        return self.fc2(functional.gelu(self.fc1(features)))


class WindowAttention(nn.Module):
    """Self-attention within 3D windows, with a learned bias for each relative position."""

    def __init__(self, width: int, heads: int, *, shifted: bool) -> None:
        super().__init__()
        self.heads = heads
        self.shifted = shifted
        self.relative_position_bias_table = nn.Parameter(torch.zeros(_TABLE_ROWS, heads))
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, features: Tensor) -> Tensor:
        """Attend over [batch, frames, rows, columns, channels], keeping its shape."""
        frames, height, width = grid = features.shape[1:4]
        # On an axis no longer than the window, the window shrinks to fit and does not shift.
        window = tuple(map(min, grid, WINDOW))
        shift = tuple(
            full // 2 if self.shifted and length > full else 0
            for length, full in zip(grid, WINDOW, strict=True)
        )
        features = _pad_to_multiple(features, window)
        padded = tuple(features.shape[1:4])
        if any(shift):
            features = features.roll([-step for step in shift], (1, 2, 3))
        windows = self._attend(_to_windows(features, window), self.bias(padded, window, shift))
        features = _from_windows(windows, padded, window)
        if any(shift):
            features = features.roll(shift, (1, 2, 3))
        return features[:, :frames, :height, :width]

    def bias(self, grid: Grid, window: Grid, shift: Grid) -> Tensor:
        """Return the attention bias, [windows, heads, tokens, tokens]. Unshifted windows share one."""
        table = self.relative_position_bias_table
        tokens = math.prod(window)
        bias = table.T.index_select(1, _table_rows(tokens, table.device)).view(1, self.heads, tokens, tokens)
        return bias + _wrap_mask(grid, window, shift, table.device, table.dtype) if any(shift) else bias

    def _attend(self, windows: Tensor, bias: Tensor) -> Tensor:
        """Attend within each window of [batch, windows, tokens, channels]."""
        batch, count, tokens, channels = windows.shape
        parts = self.qkv(windows).view(batch * count, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        # Fused kernels take four axes. Windows with their own masks join the heads, so none is repeated.
        query, key, value = (part.reshape(-1, len(bias) * self.heads, *part.shape[2:]) for part in parts)
        attended = functional.scaled_dot_product_attention(query, key, value, bias.flatten(0, 1)[None])
        attended = attended.reshape(batch, count, self.heads, tokens, -1).transpose(2, 3)
        return self.proj(attended.reshape(batch, count, tokens, channels))


def _pad_to_multiple(features: Tensor, sizes: Grid) -> Tensor:
    """Pad the frames, rows and columns with zeros, each to a multiple of its size in `sizes`."""
    frames, height, width = (-length % size for length, size in zip(features.shape[1:4], sizes, strict=True))
    return (
        functional.pad(features, (0, 0, 0, width, 0, height, 0, frames))
        if frames or height or width
        else features
    )


def _to_windows(features: Tensor, window: Grid) -> Tensor:
    """Cut [batch, frames, rows, columns, channels] into [batch, windows, tokens, channels]."""
    for axis in (3, 2, 1):
        features = features.unflatten(axis, (-1, window[axis - 1]))
    return features.permute(0, 1, 3, 5, 2, 4, 6, 7).reshape(
        len(features), -1, math.prod(window), features.shape[-1]
    )


def _from_windows(windows: Tensor, grid: Grid, window: Grid) -> Tensor:
    """Undo `_to_windows`."""
    counts = [length // size for length, size in zip(grid, window, strict=True)]
    features = windows.view(len(windows), *counts, *window, -1)
    return features.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(len(windows), *grid, -1)


@lru_cache(maxsize=32)
def _table_rows(tokens: int, device: torch.device) -> Tensor:
    """Return the bias table's row for each query and key of a window, as [tokens × tokens].

    A shrunken window uses the first tokens of the full one, even where that misstates their offsets,
    because the published weights were trained that way.
    """
    time, row, column = torch.unravel_index(torch.arange(tokens, device="cpu"), WINDOW)
    place = (time * (2 * WINDOW[1] - 1) + row) * (2 * WINDOW[2] - 1) + column
    return (place[:, None] - place[None] + _TABLE_ROWS // 2).flatten().to(device)


@lru_cache(maxsize=32)
def _wrap_mask(grid: Grid, window: Grid, shift: Grid, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Mask the pairs of tokens that only the roll made neighbours, as [windows, 1, tokens, tokens]."""
    time, row, column = (
        torch.arange(length, device="cpu") >= length - step for length, step in zip(grid, shift, strict=True)
    )
    region = 4 * time[:, None, None] + 2 * row[:, None] + column
    region = _to_windows(region[None, ..., None], window)[0]
    return torch.where(region == region.transpose(1, 2), 0.0, _MASKED)[:, None].to(device, dtype)


def from_published(tensors: Mapping[str, StoredTensor], prefix: str) -> dict[str, StoredTensor]:
    """Take the backbone from a published Kinetics checkpoint.

    Args:
        tensors: The checkpoint's tensors.
        prefix: Where the `VideoSwin` is in your model, such as "video.swin.".
    """
    return {
        prefix + name.removeprefix("backbone."): tensor
        for name, tensor in tensors.items()
        if name.startswith("backbone.") and not name.endswith("relative_position_index")
    }
