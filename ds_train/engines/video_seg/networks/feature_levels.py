"""Locate the cells of the four feature levels in each clip of a padded batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_train.engines.video_seg.config import Shape
from ds_train.engines.video_seg.networks.layers import sines
from ds_train.engines.video_seg.networks.sampling import level_table


class Cells(NamedTuple):
    """The cells of all levels, end to end and each level row by row. Coordinates are fp32, with x first."""

    shapes: Sequence[Shape]
    # [clips, cells]: false on padding.
    real: Tensor
    # [clips, cells, 2], as shares of the unpadded picture. Over the padding they go on beyond 1.
    centres: Tensor
    # [clips, levels, 2]: how much of each level the unpadded picture takes.
    shares: Tensor
    # What `level_table` makes of `shapes`. Layers read this, so that one compiled layer serves every shape.
    levels: Tensor

    @classmethod
    def of(cls, shapes: Sequence[Shape], sizes: Tensor, padded: Shape) -> "Cells":
        """Lay out the levels of a batch.

        Args:
            shapes: Each level's rows and columns.
            sizes: [clips, 2], each clip's unpadded width and height in pixels.
            padded: The batch's height and width in pixels.
        """
        centres, shares = [], []
        for height, width in shapes:
            real_columns = (sizes[:, 0] * width + padded[1] - 1) // padded[1]
            real_rows = (sizes[:, 1] * height + padded[0] - 1) // padded[0]
            axes = (torch.arange(length, device=sizes.device) + 0.5 for length in (width, height))
            grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1).flatten(0, 1)
            centres.append(grid / torch.stack([real_columns, real_rows], dim=-1)[:, None])
            shares.append(torch.stack([real_columns / width, real_rows / height], dim=-1))
        joined = torch.cat(centres, dim=1)
        real = (joined < 1).all(dim=-1)
        return cls(shapes, real, joined, torch.stack(shares, dim=1), level_table(shapes, sizes.device))

    @property
    def counts(self) -> list[int]:
        """The number of cells in each level."""
        return [height * width for height, width in self.shapes]

    def positions(self, width: int) -> Tensor:
        """Compute sine position embeddings, [clips, cells, width], with y's channels before x's."""
        return sines(self.centres.flip(-1), width // 2).flatten(-2)

    def maps(self, tokens: Tensor) -> list[Tensor]:
        """Split [clips, frames, cells, width] into each level's [clips × frames, width, rows, columns]."""
        levels = tokens.flatten(0, 1).split(self.counts, dim=1)
        return [level.mT.unflatten(-1, shape) for level, shape in zip(levels, self.shapes, strict=True)]
