"""Shuffle a stream's rows as a pure function of the step, which is as quick at step 10⁷ as at step 0."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ds_train.util.seeds import derive_seed

# A run keeps the version that it began with, since another order would repeat and skip its samples.
# In version 1, a lane's last window held only the blocks that were left, and so mixed badly.
ORDER_VERSION = 2
MAX_BLOCK_ROWS = 64
WINDOW_BLOCKS = 128
_ROUNDS = 6
_MASK64 = (1 << 64) - 1


class Permutation:
    """A seeded shuffle of range(size) that stores nothing: a Feistel network with cycle walking."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self._half = max(2, ((size - 1).bit_length() + 1) // 2)
        self._keys = [_splitmix64(seed + turn * 0x9E3779B97F4A7C15) for turn in range(_ROUNDS)]

    def __getitem__(self, position: int) -> int:
        low = (1 << self._half) - 1
        while True:
            left, right = position >> self._half, position & low
            for key in self._keys:
                left, right = right, left ^ (_splitmix64(right ^ key) & low)
            position = left << self._half | right
            if position < self.size:
                return position

    def __iter__(self) -> Iterator[int]:
        return (self[position] for position in range(self.size))


def _splitmix64(value: int) -> int:
    """Scramble a 64-bit integer with SplitMix64's output function."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK64
    return value ^ value >> 31


@dataclass(frozen=True)
class StreamOrder:
    """The order in which a stream of `size` rows is used, `batch` rows to a step.

    An epoch cuts the rows into contiguous blocks, shuffles the blocks and gives each lane a run of them. A
    lane fills a fixed range of the batch's slots and mixes rows only within a window of its blocks. So
    whichever rank serves it reads few places at a time, and a cluster reads each byte once per epoch.
    """

    size: int
    batch: int
    lanes: int
    seed: int
    version: int = ORDER_VERSION

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch

    @property
    def lane_rows(self) -> int:
        """The number of rows that one lane uses in an epoch."""
        return self.steps_per_epoch * self.batch // self.lanes

    @property
    def block_rows(self) -> int:
        """The rows in a block: as many as leave a window all its blocks, since a block is one request."""
        windows = 1 if self.version == 1 else self._windows
        return max(1, min(MAX_BLOCK_ROWS, self.lane_rows // (windows * WINDOW_BLOCKS)))

    def rows(self, step: int, slots: range) -> list[int]:
        """Return the rows in these slots of the batch, at the stream's own step (from 0)."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        lane_rows = self.lane_rows
        block_rows = self.block_rows
        width = self.batch // self.lanes
        blocks = _shuffle(lane_rows * self.lanes // block_rows, self.seed, "blocks", epoch)
        rotation = self._rotation(epoch)

        rows = []
        for slot in slots:
            lane, place = divmod(slot, width)
            position = step_in_epoch * width + place
            window, start, stop = self._window_at(position)
            mixed = start + _shuffle(stop - start, self.seed, "window", epoch, lane, window)[position - start]
            block, offset = divmod(lane * lane_rows + mixed, block_rows)
            block = blocks[block] if block < blocks.size else block  # A last, short block stays in place.
            rows.append((block * block_rows + offset + rotation) % self.size)
        return rows

    def left_out(self, epoch: int) -> list[int]:
        """Return the rows that this epoch does not use, which are fewer than a batch."""
        rotation = self._rotation(epoch)
        return [(row + rotation) % self.size for row in range(self.lane_rows * self.lanes, self.size)]

    @property
    def _windows(self) -> int:
        """The number of windows, of equal length, into which a lane's epoch is cut."""
        return math.ceil(self.lane_rows / (MAX_BLOCK_ROWS * WINDOW_BLOCKS))

    def _window_at(self, position: int) -> tuple[int, int, int]:
        """Return the number, start and stop of the window that holds this position of a lane's epoch."""
        lane_rows = self.lane_rows
        if self.version == 1:
            length = self.block_rows * WINDOW_BLOCKS
            window = position // length
            return window, window * length, min((window + 1) * length, lane_rows)
        count = self._windows
        window = ((position + 1) * count - 1) // lane_rows
        return window, window * lane_rows // count, (window + 1) * lane_rows // count

    def _rotation(self, epoch: int) -> int:
        """Return the row at which an epoch starts: where the last one's leftover rows did."""
        return derive_seed(self.seed, "rotation") - epoch * (self.size % self.batch)


@lru_cache(1024)
def _shuffle(size: int, *seed_parts: int | str) -> Permutation:
    return Permutation(size, derive_seed(*seed_parts))
