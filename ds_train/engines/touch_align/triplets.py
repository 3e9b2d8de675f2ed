"""Draw triplets for cross-sensor matching, from the dataset's index alone.

A triplet is an anchor, a positive (another sensor's frame of the same item) and a negative (another item).
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from data_tools.errors import BadSample
from data_tools.reader import Dataset, Sample

# Each kind of triplet, and the kind of its members.
TRIPLETS = {"still-triplets": "stills", "clip-triplets": "clips"}


def anchors(dataset: Dataset) -> dict[str, Any]:
    """Find the rows that can anchor each kind of triplet.

    A press that has clips anchors still triplets with their last frames, which leaves out its first three.
    """
    if not dataset.is_tagged:
        return {}
    stills, clips = (np.asarray(dataset.groups.get(kind, range(0)), np.int64) for kind in TRIPLETS.values())
    # One number for each pair of an item and a sensor.
    presses = dataset.rows["item"] ^ dataset.rows["sensor"] * np.uint64(3)
    without_clips = stills[~np.isin(presses[stills], presses[clips])]
    found = {
        "still-triplets": _with_other_sensors(dataset, np.concatenate([clips, without_clips]), stills),
        "clip-triplets": _with_other_sensors(dataset, clips, clips),
    }
    return {kind: rows for kind, rows in found.items() if len(rows)}


def _with_other_sensors(dataset: Dataset, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Keep the rows whose item two or more sensors touched, among the `candidates`."""
    items, sensors = dataset.rows["item"][candidates], dataset.rows["sensor"][candidates]
    _, first, which = np.unique(items, return_index=True, return_inverse=True)
    shared = items[sensors != sensors[first][which]] if len(first) > 1 else []  # A lone item has no negative.
    return rows[np.isin(dataset.rows["item"][rows], shared)]


class Partners:
    """Draws positives and negatives from one group of samples, "stills" or "clips".

    Items of different datasets are different, whatever their names.
    """

    def __init__(self, datasets: Sequence[Dataset], kind: str) -> None:
        self._datasets = datasets
        self._groups = [dataset.groups.get(kind, range(0)) for dataset in datasets]
        self._starts = [0, *accumulate(map(len, self._groups))]
        # For each tagged dataset: its rows sorted by item and sensor, and those two.
        self._sorted: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        for index, (dataset, rows) in enumerate(zip(datasets, self._groups, strict=True)):
            if dataset.is_tagged:
                tags = dataset.rows[rows.start : rows.stop]
                order = np.lexsort((tags["sensor"], tags["item"]))
                self._sorted[index] = (order + rows.start, tags["item"][order], tags["sensor"][order])

    def draw(self, anchor: Sample, rng: np.random.Generator) -> tuple[Sample, Sample]:
        """Draw a positive and a negative, each uniformly from the frames that qualify."""
        index = self._datasets.index(anchor.dataset)
        item, sensor = anchor.tags
        rows, items, sensors = self._sorted[index]
        start, stop = _range_of(items, item)
        first, last = (start + edge for edge in _range_of(sensors[start:stop], sensor))
        positive = rows[_draw_outside_gap(rng, start, stop, first, last, "no other sensor touched its item")]
        offset = self._starts[index]
        position = _draw_outside_gap(
            rng, 0, self._starts[-1], offset + start, offset + stop, "there is no other item"
        )
        other = int(np.searchsorted(self._starts, position, "right")) - 1
        negative = (rows if other == index else self._groups[other])[position - self._starts[other]]
        return anchor.dataset[int(positive)], self._datasets[other][int(negative)]


def _range_of(ordered: np.ndarray, tag: int) -> list[int]:
    """Return where a tag starts and stops in a sorted array."""
    return [int(ordered.searchsorted(np.uint64(tag), side)) for side in ("left", "right")]


def _draw_outside_gap(
    rng: np.random.Generator, start: int, stop: int, gap_start: int, gap_stop: int, problem: str
) -> int:
    """Draw from `range(start, stop)` without the gap. If nothing is left, raise BadSample with `problem`."""
    gap = gap_stop - gap_start
    if stop - start == gap:
        raise BadSample(f"it makes no triplet: {problem}")
    position = int(rng.integers(start, stop - gap))
    return position + gap if position >= gap_start else position
