"""Cut a grid of cells into Video Swin's shifted windows.

Padding, rolling and partitioning together are one gather, whose indices are made here. A block thus holds no
arithmetic on the grid's size, and compiles once for grids of any size.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# A length along each of frames, height and width.
Grid = tuple[int, ...]

WINDOW = (8, 7, 7)
TABLE_ROWS = math.prod(2 * length - 1 for length in WINDOW)
# Added to the attention logits of tokens that must not see each other.
_MASKED = -100.0


class Windows(NamedTuple):
    """How the cells of a grid, in the order of frame, row and column, fill the windows.

    Attributes:
        cells: [windows × tokens], the cell at each place of each window. Padding has the number of cells.
        places: [cells], the place of each cell.
        table_rows: [tokens, tokens], the row of the bias table for each query and key.
        mask: [windows, 1, tokens, tokens], which parts the tokens that only the roll made neighbours.
    """

    cells: Tensor
    places: Tensor
    table_rows: Tensor
    mask: Tensor | None

    def split(self, features: Tensor) -> Tensor:
        """Cut [batch, cells, channels] into [batch, windows, tokens, channels], with zeros for padding."""
        return _Reorder.apply(features, self.cells, self.places).unflatten(1, (-1, self.table_rows.shape[0]))

    def join(self, windows: Tensor) -> Tensor:
        """Undo `split`."""
        return _Reorder.apply(windows.flatten(1, 2), self.places, self.cells)


class _Reorder(torch.autograd.Function):
    """Gathers tokens, each at most once. So its backward pass is a gather too, and needs no atomic sums."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        """Reorder [batch, tokens, channels]. An index just past the last token gives zeros."""
        ctx.save_for_backward(inverse)
        return functional.pad(tokens, (0, 0, 0, 1)).index_select(1, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return functional.pad(gradient, (0, 0, 0, 1)).index_select(1, inverse), None, None


def windows_of(features: Tensor, *, shifted: bool) -> Windows:
    """Lay windows over [batch, frames, rows, columns, channels], on that tensor's device.

    On an axis no longer than the window, the window shrinks to fit and does not shift.
    """
    grid = tuple(features.shape[1:4])
    window = tuple(map(min, grid, WINDOW))
    shift = tuple(
        full // 2 if shifted and length > full else 0 for length, full in zip(grid, WINDOW, strict=True)
    )
    cells, places, regions = _arrange(grid, window, shift, features.device)
    mask = None
    if any(shift):
        mask = (regions[:, None, :, None] != regions[:, None, None]).to(features.dtype) * _MASKED
    return Windows(cells, places, _table_rows(math.prod(window), features.device), mask)


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _arrange(grid: Grid, window: Grid, shift: Grid, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Pad a grid to whole windows, roll it back by `shift`, and partition it.

    Returns:
        `cells` and `places` as `Windows` has them, and the region of each place, [windows, tokens]. Places
        share a region if the roll wrapped them around along the same axes.
    """
    count = math.prod(grid)
    frames, rows, columns = (-length % size for length, size in zip(grid, window, strict=True))
    cells = torch.arange(count, device=device).view(grid)
    cells = functional.pad(cells, (0, columns, 0, rows, 0, frames), value=count)
    cells = cells.roll([-step for step in shift], (0, 1, 2))
    time, row, column = (
        torch.arange(length, device=device) >= length - step
        for length, step in zip(cells.shape, shift, strict=True)
    )
    regions = 4 * time[:, None, None] + 2 * row[:, None] + column
    cells = _partition(cells, window).flatten()
    # A compiled block would depend on the shape of the tensor behind a view.
    return cells.clone(), cells.argsort()[:count].clone(), _partition(regions, window)


def _partition(grid: Tensor, window: Grid) -> Tensor:
    """Cut [frames, rows, columns] into [windows, tokens]."""
    for axis in (2, 1, 0):
        grid = grid.unflatten(axis, (-1, window[axis]))
    return grid.permute(0, 2, 4, 1, 3, 5).reshape(-1, math.prod(window))


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _table_rows(tokens: int, device: torch.device) -> Tensor:
    """Return the bias table's row for each query and key of a window, as [tokens, tokens].

    A shrunken window uses the first tokens of the full one, even where that misstates their offsets,
    because the published weights were trained that way.
    """
    time, row, column = (torch.arange(length, device=device) for length in WINDOW)
    place = (time[:, None, None] * (2 * WINDOW[1] - 1) + row[:, None]) * (2 * WINDOW[2] - 1) + column
    place = place.flatten()[:tokens]
    return place[:, None] - place[None] + TABLE_ROWS // 2
