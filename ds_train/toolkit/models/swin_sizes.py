"""Video Swin's sizes. Apart from the network, so that recipes are checked without importing torch."""

from typing import Literal, NamedTuple


class SwinSize(NamedTuple):
    width: int
    blocks: tuple[int, ...]
    heads: tuple[int, ...]


SwinName = Literal["nano", "tiny", "small", "base"]
SWIN_SIZES: dict[SwinName, SwinSize] = {
    "nano": SwinSize(16, (2, 2, 2, 2), (1, 1, 2, 4)),  # For CPUs; it has no published weights.
    "tiny": SwinSize(96, (2, 2, 6, 2), (3, 6, 12, 24)),
    "small": SwinSize(96, (2, 2, 18, 2), (3, 6, 12, 24)),
    "base": SwinSize(128, (2, 2, 18, 2), (4, 8, 16, 32)),
}
