"""Measure how well batches mix a source that is sorted by class."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.packing import sorted_table
from data_tools.packing.plan import Arrangement
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from data_tools.sources import table as table_layout
from ds_train.data.order import StreamOrder

_SAMPLES = 100_000
_CLASSES = 100
_BATCH = 256
_LANES = 8


def clumping(labels: np.ndarray, size: int) -> float:
    """Compare how often two samples in a run of `size` share a class with how often any two do.

    A full shuffle gives 1. A sorted source gives nearly the number of classes.
    """

    def agreement(run: np.ndarray) -> float:
        counts = np.bincount(run)
        return float((counts * (counts - 1)).sum() / (len(run) * (len(run) - 1)))

    runs = labels[: len(labels) // size * size].reshape(-1, size)
    return float(np.mean(list(map(agreement, runs)))) / agreement(labels)


def epoch_labels(dataset: Dataset, batch: int, lanes: int) -> np.ndarray:
    """Return the labels of one epoch's samples, in the order in which training meets them."""
    order = StreamOrder(len(dataset), batch, lanes, seed=0)
    rows = (row for step in range(order.steps_per_epoch) for row in order.rows(step, range(batch)))
    return np.array([sample.fields["label"] for sample in dataset.samples(rows)])


def table(folder: Path) -> Iterator[str]:
    """Tabulate the clumping of packed data, beside a full shuffle and no shuffle."""
    source = sorted_table(folder / "sorted", _SAMPLES, _CLASSES)
    orders = {}
    for name, shuffle in (("Packed", True), ("Packed with `--no-shuffle`, or adopted as it is", False)):
        options = PackOptions(2, overwrite=True, arrangement=Arrangement(shuffle))
        (packed,) = write_dataset(table_layout.source([str(source)]), folder / "packed", options)
        orders[name] = epoch_labels(Dataset(packed), _BATCH, _LANES)
    orders["A full shuffle"] = np.random.default_rng(0).permutation(orders["Packed"])
    orders["No shuffle at all"] = np.sort(orders["Packed"])
    yield "\n| Clumping | Micro-batch of 32 | Batch of 256 | 20 batches |\n|---|---|---|---|"
    for name, labels in orders.items():
        sizes = (_BATCH // _LANES, _BATCH, 20 * _BATCH)
        yield f"| {name} | " + " | ".join(f"{clumping(labels, size):.2f}" for size in sizes) + " |"
