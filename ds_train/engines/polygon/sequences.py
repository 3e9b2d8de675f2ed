"""Rings of corners as one sequence of tokens and each corner's successor, and back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from data_tools.geo.outlines import Ring

# The rings of one annotation, such as an outside and its holes.
Building = Sequence[Ring]


class Target(NamedTuple):
    tokens: np.ndarray
    successors: np.ndarray
    # How many buildings found no room.
    dropped: int


@dataclass(frozen=True)
class Coding:
    """A token below `size` is a coordinate in a picture of that side."""

    size: int
    slots: int

    @property
    def start(self) -> int:
        return self.size

    @property
    def end(self) -> int:
        return self.size + 1

    @property
    def pad(self) -> int:
        return self.size + 2

    @property
    def vocabulary(self) -> int:
        return self.size + 3

    def target(self, buildings: Iterable[Building]) -> Target:
        """A building that does not fit is left out whole, so that successors stay a permutation."""
        corners: list[np.ndarray] = []
        successors, dropped = np.arange(self.slots), 0
        for rings in buildings:
            if len(corners) + sum(map(len, rings)) > self.slots:
                dropped += 1
                continue
            for ring in rings:
                own = slice(len(corners), len(corners) + len(ring))
                successors[own] = np.roll(successors[own], -1)
                corners.extend(ring[:, ::-1])
        coordinates = np.rint(np.ravel(corners).clip(0, self.size) * (self.size - 1) / self.size)
        tokens = np.full(2 * self.slots + 2, self.pad)
        tokens[: len(coordinates) + 2] = [self.start, *coordinates, self.end]
        return Target(tokens, successors, dropped)

    def rings(self, tokens: np.ndarray, successors: np.ndarray) -> list[Ring]:
        """The cycles, each from its lowest slot and without the slots past the end."""
        count = int(np.cumprod(tokens[1:] < self.size).sum()) // 2
        corners = tokens[1 : 2 * count + 1].reshape(-1, 2)[:, ::-1] * self.size / (self.size - 1)
        rings, unvisited = [], set(range(self.slots))
        for slot in range(count):
            cycle = []
            while slot in unvisited:
                unvisited.remove(slot)
                cycle.append(slot)
                slot = successors[slot]
            rings.append(corners[[at for at in cycle if at < count]])
        return [ring for ring in rings if len(ring) >= 3]


def signed_area(ring: Ring) -> float:
    """Positive for a ring that runs clockwise in a picture."""
    (x, y), (next_x, next_y) = ring.T, np.roll(ring, -1, axis=0).T
    return float(x @ next_y - y @ next_x) / 2


def in_reading_order(buildings: Iterable[Building]) -> list[Building]:
    """Each ring clockwise from its top corner, and buildings from top to bottom."""

    def from_top(ring: Ring) -> Ring:
        ring = ring if signed_area(ring) > 0 else ring[::-1]
        return np.roll(ring, -np.lexsort(ring.T)[0], axis=0)

    return sorted(
        (list(map(from_top, rings)) for rings in buildings), key=lambda rings: tuple(rings[0][0, ::-1])
    )
