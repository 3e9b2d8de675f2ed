"""Decide which conversations share a row of tokens.

That depends only on the seed and on the conversations' lengths. It is worked out once for each dataset and
kept among the run's assets, so that any rank of any later job can look a row up.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

# Conversations share a row only within a window of so many, which keeps a row's reads close together.
_WINDOW = 4096


@dataclass(frozen=True)
class Packs:
    """The packed rows of one dataset. Each is known by its first conversation, and they are in that order.

    Attributes:
        members: [conversations]. The dataset's rows, pack after pack.
        starts: [packs + 1]. Where each pack starts in `members`.
        leaders: [packs]. The first of each pack's members.
    """

    members: np.ndarray
    starts: np.ndarray
    leaders: np.ndarray

    def rows_with(self, leader: int) -> list[int]:
        """Return the dataset's rows in the pack that this one leads."""
        pack = self.leaders.searchsorted(leader)
        return self.members[self.starts[pack] : self.starts[pack + 1]].tolist()

    def save(self, path: Path) -> None:
        """Write the packs as one NumPy file."""
        np.savez(path, members=self.members, starts=self.starts, leaders=self.leaders)

    @classmethod
    def load(cls, path: Path) -> "Packs":
        """Read what `save` wrote."""
        with np.load(path, allow_pickle=False) as arrays:
            return cls(**arrays)


def pack(lengths: np.ndarray, capacity: int, seed: int) -> Packs:
    """Fill rows by best fit, longest conversation first. The seed orders those of equal length.

    Args:
        lengths: [conversations], in tokens. One of `capacity` tokens gets a row to itself.
    """
    rng = np.random.default_rng(seed)
    packs: list[list[int]] = []
    for start in range(0, len(lengths), _WINDOW):
        window = start + rng.permutation(min(_WINDOW, len(lengths) - start))
        # The room left in each of the window's packs, with its index, from least to most.
        rooms: list[tuple[int, int]] = []
        for row in window[np.argsort(-lengths[window], kind="stable")].tolist():
            length = int(lengths[row])
            tightest = bisect_left(rooms, (length, 0))
            if tightest == len(rooms):
                rooms.append((capacity, len(packs)))
                packs.append([])
            room, index = rooms.pop(tightest)
            packs[index].append(row)
            insort(rooms, (room - length, index))
    packs.sort()
    dtype = np.min_scalar_type(len(lengths))
    return Packs(
        members=np.fromiter(chain.from_iterable(packs), dtype),
        starts=np.cumsum([0, *map(len, packs)], dtype=dtype),
        leaders=np.array([members[0] for members in packs], dtype),
    )
