"""Where the cells of the four feature levels lie, in each clip of a padded batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_train.engines.video_seg.layers import sines
from ds_train.engines.video_seg.sampling import Shape


class Cells(NamedTuple):
    """Levels are end to end, each row by row. Coordinates are fp32, with x first."""

    shapes: Sequence[Shape]
    # [clips, cells]: false on padding.
    real: Tensor
    # [clips, cells, 2], as shares of the unpadded picture. Over the padding they go on beyond 1.
    centres: Tensor
    # [clips, levels, 2]: how much of each level the unpadded picture takes.
    shares: Tensor

    @classmethod
    def of(cls, shapes: Sequence[Shape], sizes: Tensor, padded: Shape) -> "Cells":
        """`sizes` is each clip's unpadded width and height."""
        centres, shares = [], []
        for height, width in shapes:
            across = (sizes[:, 0] * width + padded[1] - 1) // padded[1]
            down = (sizes[:, 1] * height + padded[0] - 1) // padded[0]
            axes = (torch.arange(length, device=sizes.device) + 0.5 for length in (width, height))
            places = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1).flatten(0, 1)
            centres.append(places / torch.stack([across, down], dim=-1)[:, None])
            shares.append(torch.stack([across / width, down / height], dim=-1))
        joined = torch.cat(centres, dim=1)
        return cls(shapes, (joined < 1).all(dim=-1), joined, torch.stack(shares, dim=1))

    @property
    def counts(self) -> list[int]:
        return [height * width for height, width in self.shapes]

    def positions(self, width: int) -> Tensor:
        """[clips, cells, width]: y's channels, then x's."""
        return sines(self.centres.flip(-1), width // 2).flatten(-2)

    def maps(self, tokens: Tensor) -> list[Tensor]:
        """[clips, frames, cells, width] as one [pictures, width, rows, columns] for each level."""
        levels = tokens.flatten(0, 1).split(self.counts, dim=1)
        return [level.mT.unflatten(-1, shape) for level, shape in zip(levels, self.shapes, strict=True)]
