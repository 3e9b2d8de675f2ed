"""Video Swin Transformer (Liu et al., arXiv 2106.13230). Parameter names match the published weights."""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.toolkit.models.swin_sizes import SwinSize
from ds_train.toolkit.models.swin_windows import TABLE_ROWS, Windows, windows_of
from ds_train.toolkit.weight_files import StoredTensor

__all__ = ["VideoSwin", "from_published"]

PATCH = 4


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
        self.drop_rates = drop_rates
        self.blocks = nn.ModuleList(Block(width, heads) for _ in drop_rates)
        self.downsample = PatchMerging(width) if merges else nn.Identity()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Transform [batch, frames, rows, columns, channels]. Return it before and after the merging."""
        windows = [windows_of(features, shifted=shifted) for shifted in (False, True)]
        cells = features.flatten(1, 3).clone()  # Given a view, a compiled block would depend on the grid.
        for index, (block, rate) in enumerate(zip(self.blocks, self.drop_rates, strict=True)):
            cells = block(cells, windows[index % 2], branch_scales(cells, rate) if self.training else None)
        features = cells.unflatten(1, features.shape[1:4])
        return features, self.downsample(features)


def branch_scales(features: Tensor, drop_rate: float) -> Tensor:
    """Draw stochastic depth for a block's two branches, as [2, batch, 1, 1]: 0 for a sample that drops one.

    It is drawn outside the block, so that blocks with different rates share their compiled code.
    """
    if not drop_rate:
        return features.new_ones(2, len(features), 1, 1)
    draws = torch.stack([torch.rand(len(features), 1, 1, device=features.device) for _ in range(2)])
    return ((draws >= drop_rate) / (1 - drop_rate)).to(features.dtype)


class PatchMerging(nn.Module):
    """Joins each 2×2 cells of a frame into one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Halve the rows and columns of [batch, frames, rows, columns, channels], and double its channels."""
        rows, columns = features.shape[2:4]
        if rows % 2 or columns % 2:
            features = functional.pad(features, (0, 0, 0, columns % 2, 0, rows % 2))
        pairs = features.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        # Neighbours are concatenated down each column first: (0,0), (1,0), (0,1), (1,1).
        return self.reduction(self.norm(pairs.permute(0, 1, 2, 4, 5, 3, 6).flatten(4)))


class Block(nn.Module):
    """A pre-norm transformer block with window attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width)

    def forward(self, features: Tensor, windows: Windows, scales: Tensor | None) -> Tensor:
        """Transform [batch, cells, channels], keeping its shape. In training, pass `branch_scales`."""
        branch = self.attn(self.norm1(features), windows)
        features = features + branch if scales is None else torch.addcmul(features, branch, scales[0])
        branch = self.mlp(self.norm2(features))
        return features + branch if scales is None else torch.addcmul(features, branch, scales[1])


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

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.relative_position_bias_table = nn.Parameter(torch.zeros(TABLE_ROWS, heads))
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, features: Tensor, windows: Windows) -> Tensor:
        """Attend over [batch, cells, channels], keeping its shape."""
        return self.proj(windows.join(self._attend(self.qkv(windows.split(features)), self.bias(windows))))

    def bias(self, windows: Windows) -> Tensor:
        """Return the attention bias, [windows, heads, tokens, tokens]. Unshifted windows share one."""
        rows = windows.table_rows
        bias = self.relative_position_bias_table.T.index_select(1, rows.flatten()).view(1, -1, *rows.shape)
        return bias if windows.mask is None else bias + windows.mask

    def _attend(self, projected: Tensor, bias: Tensor) -> Tensor:
        """Attend within each window of [batch, windows, tokens, 3 × channels], giving a third as many."""
        batch, count, tokens, _ = projected.shape
        parts = projected.view(batch * count, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        # Fused kernels take four axes. Windows with their own masks join the heads, so none is repeated.
        query, key, value = (part.reshape(-1, len(bias) * self.heads, *part.shape[2:]) for part in parts)
        attended = functional.scaled_dot_product_attention(query, key, value, bias.flatten(0, 1)[None])
        return attended.reshape(batch, count, self.heads, tokens, -1).transpose(2, 3).flatten(3)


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
