"""The tokenizer's convolutional encoder and decoder."""

import math

from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.masked_image.config import TokenizerSizes


def _norm(width: int) -> nn.GroupNorm:
    """32 groups, unless that would leave under four channels in each."""
    return nn.GroupNorm(math.gcd(width, 32 if width >= 128 else max(1, width // 4)), width, eps=1e-6)


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(inputs), _convolution(inputs, outputs)
        self.norm2, self.conv2 = _norm(outputs), _convolution(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, grid: Tensor) -> Tensor:
        inner = self.conv1(functional.silu(self.norm1(grid)))
        return self.shortcut(grid) + self.conv2(functional.silu(self.norm2(inner)))


class GridAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.qkv = nn.Conv2d(width, 3 * width, 1)
        self.out = nn.Conv2d(width, width, 1)

    def forward(self, grid: Tensor) -> Tensor:
        cells = self.qkv(self.norm(grid)).flatten(2).transpose(1, 2).contiguous()
        mixed = functional.scaled_dot_product_attention(*cells[:, None].chunk(3, dim=-1))[:, 0]
        return grid + self.out(mixed.transpose(1, 2).unflatten(2, grid.shape[2:]))


class Halve(nn.Conv2d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, stride=2)

    def forward(self, grid: Tensor) -> Tensor:
        return super().forward(functional.pad(grid, (0, 1, 0, 1)))


class Double(nn.Conv2d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1)

    def forward(self, grid: Tensor) -> Tensor:
        return super().forward(functional.interpolate(grid, scale_factor=2.0))


class Level(nn.Module):
    def __init__(self, inputs: int, width: int, blocks: int, attends: bool, resize: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Residual(width if at else inputs, width) for at in range(blocks))
        self.attention = nn.ModuleList(GridAttention(width) for _ in range(blocks * attends))
        self.resize = resize

    def forward(self, grid: Tensor) -> Tensor:
        for at, block in enumerate(self.blocks):
            grid = self.attention[at](block(grid)) if self.attention else block(grid)
        return self.resize(grid)


def _middle(width: int) -> nn.Sequential:
    return nn.Sequential(Residual(width, width), GridAttention(width), Residual(width, width))


class Encoder(nn.Module):
    def __init__(self, sizes: TokenizerSizes) -> None:
        super().__init__()
        widths, last = sizes.widths, len(sizes.widths) - 1
        self.stem = _convolution(3, widths[0])
        self.levels = nn.Sequential(
            *(
                Level(
                    widths[max(at - 1, 0)],
                    width,
                    sizes.blocks,
                    at == last,
                    Halve(width) if at < last else nn.Identity(),
                )
                for at, width in enumerate(widths)
            )
        )
        self.middle = _middle(widths[-1])
        self.norm, self.head = _norm(widths[-1]), _convolution(widths[-1], sizes.channels)
        self.latent = _convolution(sizes.channels, sizes.channels)

    def forward(self, images: Tensor) -> Tensor:
        """[batch, 3, height, width] in [−1, 1], to an fp32 latent of [batch, cells, channels]."""
        grid = self.middle(self.levels(self.stem(images.to(next(self.parameters()).dtype))))
        return self.latent(self.head(functional.silu(self.norm(grid)))).flatten(2).transpose(1, 2).float()


class Decoder(nn.Module):
    def __init__(self, sizes: TokenizerSizes) -> None:
        super().__init__()
        widths, last = sizes.widths, len(sizes.widths) - 1
        self.latent = _convolution(sizes.channels, sizes.channels)
        self.stem = _convolution(sizes.channels, widths[-1])
        self.middle = _middle(widths[-1])
        self.levels = nn.ModuleList(
            Level(
                widths[min(at + 1, last)],
                width,
                sizes.blocks + 1,
                at == last,
                Double(width) if at else nn.Identity(),
            )
            for at, width in enumerate(widths)
        )
        self.norm, self.head = _norm(widths[0]), _convolution(widths[0], 3)

    def forward(self, latent: Tensor) -> Tensor:
        """The images are not clamped, so that training has a gradient everywhere."""
        grid = latent.unflatten(1, (math.isqrt(latent.shape[1]), -1)).permute(0, 3, 1, 2)
        grid = self.middle(self.stem(self.latent(grid.to(next(self.parameters()).dtype))))
        for level in reversed(self.levels):
            grid = level(grid)
        return self.head(functional.silu(self.norm(grid))).float()
