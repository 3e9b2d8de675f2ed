"""Shuffle a stream's rows as a pure function of the step, which is as quick at step 10⁷ as at step 0."""

from collections.abc import Iterator
from dataclasses import dataclass

from ds_train.util.seeds import derive_seed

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

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch

    @property
    def lane_rows(self) -> int:
        """The number of rows that one lane uses in an epoch."""
        return self.steps_per_epoch * self.batch // self.lanes

    @property
    def block_rows(self) -> int:
        """The rows in a block: as many as leave each lane a whole window, since a block is one request."""
        return max(1, min(MAX_BLOCK_ROWS, self.lane_rows // WINDOW_BLOCKS))

    def rows(self, step: int, slots: range) -> list[int]:
        """Return the rows in these slots of the batch, at the stream's own step (from 0)."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        lane_rows = self.lane_rows
        block_rows = self.block_rows
        width = self.batch // self.lanes
        window_rows = block_rows * WINDOW_BLOCKS
        kept = lane_rows * self.lanes
        blocks = Permutation(kept // block_rows, derive_seed(self.seed, "blocks", epoch))
        # Each epoch starts where the last one's leftover rows did, so it drops the next ones along.
        rotation = derive_seed(self.seed, "rotation") - epoch * (self.size - kept)

        windows: dict[tuple[int, int], Permutation] = {}
        rows = []
        for slot in slots:
            lane, place = divmod(slot, width)
            window, within = divmod(step_in_epoch * width + place, window_rows)
            start = window * window_rows
            if (lane, window) not in windows:
                seed = derive_seed(self.seed, "window", epoch, lane, window)
                windows[lane, window] = Permutation(min(window_rows, lane_rows - start), seed)
            block, offset = divmod(lane * lane_rows + start + windows[lane, window][within], block_rows)
            block = blocks[block] if block < blocks.size else block  # A last, short block stays in place.
            rows.append((block * block_rows + offset + rotation) % self.size)
        return rows
