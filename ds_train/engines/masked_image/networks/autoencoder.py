"""The tokenizer's convolutional encoder and decoder."""

import math

from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.masked_image.config import TokenizerSizes


def _group_norm(width: int) -> nn.GroupNorm:
    """Build a GroupNorm with 32 groups, or fewer where that would leave under four channels in each."""
    return nn.GroupNorm(math.gcd(width, 32 if width >= 128 else max(1, width // 4)), width, eps=1e-6)


def _convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions, each after a GroupNorm and SiLU, around a shortcut."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.norm1 = _group_norm(in_channels)
        self.conv1 = _convolution(in_channels, out_channels)
        self.norm2 = _group_norm(out_channels)
        self.conv2 = _convolution(out_channels, out_channels)
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map [batch, in_channels, height, width] to [batch, out_channels, height, width]."""
        inner = self.conv1(functional.silu(self.norm1(features)))
        return self.shortcut(features) + self.conv2(functional.silu(self.norm2(inner)))


class GridAttention(nn.Module):
    """Residual single-head self-attention between all cells of a feature map."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _group_norm(width)
        self.qkv = nn.Conv2d(width, 3 * width, 1)
        self.out = nn.Conv2d(width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Mix the cells of [batch, channels, height, width], and keep that shape."""
        cells = self.qkv(self.norm(features)).flatten(2).transpose(1, 2).contiguous()
        mixed = functional.scaled_dot_product_attention(*cells[:, None].chunk(3, dim=-1))[:, 0]
        return features + self.out(mixed.transpose(1, 2).unflatten(2, features.shape[2:]))


class Downsample(nn.Conv2d):
    """A strided convolution, padded only at the right and bottom, as the published weights expect."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, stride=2)

    def forward(self, features: Tensor) -> Tensor:
        """Halve the height and width of [batch, channels, height, width]."""
        return super().forward(functional.pad(features, (0, 1, 0, 1)))


class Upsample(nn.Conv2d):
    """Nearest-neighbour upsampling, and then a convolution."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        """Double the height and width of [batch, channels, height, width]."""
        return super().forward(functional.interpolate(features, scale_factor=2.0))


class Level(nn.Module):
    """The residual blocks at one resolution, each with optional attention, and then a change of size."""

    def __init__(self, in_channels: int, width: int, depth: int, resize: nn.Module, *, attends: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            ResidualBlock(width if index else in_channels, width) for index in range(depth)
        )
        self.attention = nn.ModuleList(
            GridAttention(width) if attends else nn.Identity() for _ in range(depth)
        )
        self.resize = resize

    def forward(self, features: Tensor) -> Tensor:
        """Map [batch, in_channels, height, width] to the level's width, at the size that `resize` gives."""
        for block, attention in zip(self.blocks, self.attention, strict=True):
            features = attention(block(features))
        return self.resize(features)


def _middle(width: int) -> nn.Sequential:
    return nn.Sequential(ResidualBlock(width, width), GridAttention(width), ResidualBlock(width, width))


class Encoder(nn.Module):
    """Turns images into a grid of latent vectors, with one cell per `sizes.stride` pixels a side."""

    def __init__(self, sizes: TokenizerSizes) -> None:
        super().__init__()
        widths = sizes.widths
        last = len(widths) - 1
        self.stem = _convolution(3, widths[0])
        self.levels = nn.Sequential(
            *(
                Level(
                    widths[max(index - 1, 0)],
                    width,
                    sizes.blocks,
                    Downsample(width) if index < last else nn.Identity(),
                    attends=index == last,
                )
                for index, width in enumerate(widths)
            )
        )
        self.middle = _middle(widths[-1])
        self.norm = _group_norm(widths[-1])
        self.head = _convolution(widths[-1], sizes.channels)
        self.latent = _convolution(sizes.channels, sizes.channels)

    def forward(self, images: Tensor) -> Tensor:
        """Map images [batch, 3, height, width] in [−1, 1] to an fp32 latent [batch, cells, channels]."""
        features = self.middle(self.levels(self.stem(images.to(next(self.parameters()).dtype))))
        return self.latent(self.head(functional.silu(self.norm(features)))).flatten(2).transpose(1, 2).float()


class Decoder(nn.Module):
    """Turns a square grid of latent vectors back into images."""

    def __init__(self, sizes: TokenizerSizes) -> None:
        super().__init__()
        widths = sizes.widths
        last = len(widths) - 1
        self.latent = _convolution(sizes.channels, sizes.channels)
        self.stem = _convolution(sizes.channels, widths[-1])
        self.middle = _middle(widths[-1])
        self.levels = nn.ModuleList(
            Level(
                widths[min(index + 1, last)],
                width,
                sizes.blocks + 1,
                Upsample(width) if index else nn.Identity(),
                attends=index == last,
            )
            for index, width in enumerate(widths)
        )
        self.norm = _group_norm(widths[0])
        self.head = _convolution(widths[0], 3)

    def forward(self, latent: Tensor) -> Tensor:
        """Map a latent [batch, cells, channels] to fp32 images [batch, 3, height, width].

        The images are not clamped to [−1, 1], so that training has a gradient everywhere.
        """
        features = latent.unflatten(1, (math.isqrt(latent.shape[1]), -1)).permute(0, 3, 1, 2)
        features = self.middle(self.stem(self.latent(features.to(next(self.parameters()).dtype))))
        for level in reversed(self.levels):
            features = level(features)
        return self.head(functional.silu(self.norm(features))).float()
