"""Encode a tile's shapes as a sequence of corner tokens and each corner's successor, and decode them.

An open line is encoded as a ring, whose last point is followed by its first. That edge is never drawn.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from data_tools.geo.outlines import Ring

# The rings of one annotation, such as an outside and its holes, or the one line of a road.
Instance = Sequence[Ring]


class Target(NamedTuple):
    """What the model should predict for one tile."""

    # [2·slots + 2]: the start token, each corner's y and x, the end token, and padding.
    tokens: np.ndarray
    # [slots]: the slot of the next corner in the same ring. An unused slot is its own successor.
    successors: np.ndarray
    # How many instances did not fit in the slots.
    dropped: int


class Coding:
    """The vocabulary for tiles of `size` pixels a side, with at most `slots` corners.

    A token below `size` is a coordinate. The three after those are `start`, `end` and `pad`.

    Args:
        has_lines: Whether the shapes are open lines, and not polygons.
    """

    def __init__(self, size: int, slots: int, *, has_lines: bool = False) -> None:
        self.has_lines = has_lines
        self.fewest_corners = 2 if has_lines else 3
        self.size = size
        self.slots = slots
        self.vocabulary = size + 3
        self.start, self.end, self.pad = range(size, self.vocabulary)

    def target(self, instances: Iterable[Instance]) -> Target:
        """Encode instances whose rings are arrays [corners, 2] of (x, y) in pixels.

        An instance that does not fit is left out whole, so that the successors stay a permutation.
        """
        corners: list[np.ndarray] = []
        successors = np.arange(self.slots)
        dropped = 0
        for rings in instances:
            if len(corners) + sum(map(len, rings)) > self.slots:
                dropped += 1
                continue
            for ring in rings:
                ring_slots = slice(len(corners), len(corners) + len(ring))
                successors[ring_slots] = np.roll(successors[ring_slots], -1)
                corners.extend(ring[:, ::-1])
        coordinates = np.rint(np.ravel(corners).clip(0, self.size) * (self.size - 1) / self.size)
        tokens = np.full(2 * self.slots + 2, self.pad)
        tokens[: len(coordinates) + 2] = [self.start, *coordinates, self.end]
        return Target(tokens, successors, dropped)

    def rings(self, tokens: np.ndarray, successors: np.ndarray) -> list[Ring]:
        """Decode tokens and successors, shaped as in `Target`, into rings of (x, y) in pixels.

        Each cycle of successors is a ring, which starts at its lowest slot. Slots past the end token are
        skipped, and a cycle of under `fewest_corners` is dropped.
        """
        count = int(np.cumprod(tokens[1:] < self.size).sum()) // 2
        corners = tokens[1 : 2 * count + 1].reshape(-1, 2)[:, ::-1] * self.size / (self.size - 1)
        rings = []
        unvisited = set(range(self.slots))
        for slot in range(count):
            cycle = []
            while slot in unvisited:
                unvisited.remove(slot)
                cycle.append(slot)
                slot = successors[slot]
            rings.append(corners[[index for index in cycle if index < count]])
        return [ring for ring in rings if len(ring) >= self.fewest_corners]


def signed_area(ring: Ring) -> float:
    """Return a ring's area, which is positive if it runs clockwise in an image."""
    x, y = ring.T
    next_x, next_y = np.roll(ring, -1, axis=0).T
    return float(x @ next_y - y @ next_x) / 2


def in_reading_order(buildings: Iterable[Instance]) -> list[Instance]:
    """Sort buildings from top to bottom, and make each ring run clockwise from its top corner."""

    def from_top(ring: Ring) -> Ring:
        ring = ring if signed_area(ring) > 0 else ring[::-1]
        return np.roll(ring, -np.lexsort(ring.T)[0], axis=0)

    ordered = [list(map(from_top, rings)) for rings in buildings]
    return sorted(ordered, key=lambda rings: tuple(rings[0][0, ::-1]))  # By the first corner's y, then x.


def lines_in_reading_order(roads: Iterable[Instance]) -> list[Instance]:
    """Make each line start at its upper end, and sort them from top to bottom."""

    def reading_key(line: Ring) -> list[float]:
        return line[:, ::-1].ravel().tolist()  # Each point's y, then x.

    lines = [min(line, line[::-1], key=reading_key) for road in roads for line in road]
    return [[line] for line in sorted(lines, key=reading_key)]
