"""Video Swin's sizes. They have their own module so that a recipe can be checked without importing torch."""

from typing import Literal, NamedTuple

__all__ = ["SWIN_SIZES", "SwinName", "SwinSize"]


class SwinSize(NamedTuple):
    """The first stage's channels, which double in each later one, and each stage's blocks and heads."""

    width: int
    blocks: tuple[int, ...]
    heads: tuple[int, ...]


SwinName = Literal["nano", "micro", "tiny", "small", "base"]
SWIN_SIZES: dict[SwinName, SwinSize] = {
    "nano": SwinSize(16, (2, 2, 2, 2), (1, 1, 2, 4)),  # For CPUs; it has no published weights.
    "micro": SwinSize(32, (1, 1, 2, 2), (1, 2, 4, 8)),  # Likewise.
    "tiny": SwinSize(96, (2, 2, 6, 2), (3, 6, 12, 24)),
    "small": SwinSize(96, (2, 2, 18, 2), (3, 6, 12, 24)),
    "base": SwinSize(128, (2, 2, 18, 2), (4, 8, 16, 32)),
}
