"""Look samples and shards up in a dataset's index."""

from bisect import bisect_left
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from data_tools.errors import UserError
from data_tools.shards import index
from data_tools.shards.index_pages import PagedTable
from data_tools.shards.index_table import Table, listed_file, open_table
from data_tools.shards.pending import Current

AnyTable = Table | PagedTable


class IndexEntry(NamedTuple):
    """What the index says of one sample: its `index.ROW`, and an `index.MEMBER` for each member."""

    row: tuple[int, ...]
    members: list[tuple[int, int, int, int, int]]


class ShardIndex(NamedTuple):
    """One shard's part of the index. Its rows are in the order in which the shard stores them."""

    row_numbers: np.ndarray
    # Their `first` counts from the start of `members`.
    rows: np.ndarray
    members: np.ndarray


class Index:
    """A dataset's two tables. A small index is read whole, and a large one a page at a time.

    Attributes:
        groups: The range of rows of each kind of sample.
        is_fetched: Whether a look-up may cost a request.
    """

    def __init__(self, dataset: Current) -> None:
        manifest = dataset.manifest
        row_types = (index.ROW, index.TAGGED_ROW)
        self.rows: AnyTable
        self.members: AnyTable
        if any(file.name == index.PAGES for file in manifest.index):
            checksums = open_table(dataset, index.PAGES, (index.PAGE_CHECKSUM,)).whole()
            self.rows = _paged(dataset, index.ROWS, row_types, checksums)
            self.members = _paged(dataset, index.MEMBERS, (index.MEMBER,), checksums[self.rows.page_count :])
        else:
            self.rows = open_table(dataset, index.ROWS, row_types)
            self.members = open_table(dataset, index.MEMBERS, (index.MEMBER,))
        if not len(self.rows) == manifest.samples == sum(manifest.groups.values()):
            raise UserError(
                f"{dataset.folder}: the index has {len(self.rows):,} rows, and the manifest another count"
            )
        bounds = pairwise(accumulate(manifest.groups.values(), initial=0))
        self.groups = {group: range(*ends) for group, ends in zip(manifest.groups, bounds, strict=True)}
        self.is_fetched = isinstance(self.rows, PagedTable) and self.rows.is_remote

    def position(self, row: int) -> int:
        """Resolve a negative row, and raise IndexError if there is no such row."""
        return range(len(self.rows))[row]

    def row(self, row: int) -> tuple[int, ...]:
        """Return a sample's `index.ROW`."""
        return self.rows.take(self.position(row), 1).item()

    def entry(self, row: int) -> IndexEntry:
        """Return a sample's row and members."""
        found = self.row(row)
        return IndexEntry(found, self.members.take(found[0], found[1]).tolist())

    def of_shard(self, shard: int) -> ShardIndex:
        """Return the rows and members of one shard.

        Members are sorted by their shard, and each group's rows by their first member, so both are bisected.
        """
        members = _between(self.members, "shard", range(len(self.members)), shard, shard + 1)
        runs = [
            _between(self.rows, "first", group, members.start, members.stop) for group in self.groups.values()
        ]
        rows = np.concatenate([self.rows.take(run.start, len(run)) for run in runs])
        numbers = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        rows["first"] -= members.start
        order = np.argsort(rows["first"], kind="stable")
        return ShardIndex(numbers[order], rows.take(order), self.members.take(members.start, len(members)))


def _paged(dataset: Current, name: str, dtypes: tuple[np.dtype, ...], checksums: np.ndarray) -> PagedTable:
    file = dataset.folder_of(name) / name
    size = listed_file(dataset, name).bytes
    return PagedTable(file, size, dtypes, checksums, partial(open_table, dataset, name, dtypes))


def _between(table: AnyTable, column: str, positions: range, low: int, high: int) -> range:
    """Return those of the sorted `positions` whose value in `column` is from `low` up to `high`."""

    def value(position: int) -> int:
        return table.take(position, 1)[column].item()

    return positions[bisect_left(positions, low, key=value) : bisect_left(positions, high, key=value)]
