"""Check a dataset's index and every checksum for `ds-shard verify`, and if asked, decode every sample.

Workers take one shard, or one stretch of the index, at a time, so memory does not grow with the dataset.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from data_tools.errors import BadSample, UserError, placed
from data_tools.media import pictures
from data_tools.reader import Dataset, Sample
from data_tools.shards import index
from data_tools.shards.index_pages import PagedTable
from data_tools.shards.index_reader import ShardIndex
from data_tools.shards.pending import Current
from data_tools.storage.checksums import Checksummed
from data_tools.util import progress
from data_tools.util.parallel import ordered_map, tick
from data_tools.util.parts import WHOLE, Part

_DECODED_AT_ONCE = 512
_ENTRIES_AT_ONCE = 256 * index.PAGE_ENTRIES

# The dataset being checked. Forked workers inherit it, which saves opening it for every job.
_dataset: list[Dataset] = []


class _Checked(NamedTuple):
    """What was found in one shard."""

    problems: list[str]
    # The first row of each record that fails its checksum, or None if the shard cannot be read at all.
    damaged_rows: list[int] | None


def problems(dataset: Dataset, decode: bool, workers: int, part: Part = WHOLE) -> Iterator[str]:
    """Yield a message for each problem in a dataset, naming its shard and key.

    Args:
        dataset: What to check.
        decode: Whether to decode the images, videos and fields that match their checksums, too.
        workers: The number of processes to use.
        part: The share of the index and of the shards to check.
    """
    problem = index_problem(dataset, workers, part)
    if problem:
        yield problem
        return
    shards = list(filter(part.has, range(len(dataset.manifest.shards))))
    # The damaged rows of each shard that can be read.
    readable: dict[int, list[int]] = {}
    checks = ordered_map(_check_shard, shards, min(workers, len(shards)))
    with progress.progress("Checking shards", len(shards)), closing(checks):
        for shard, checked in zip(shards, checks, strict=True):
            yield from checked.problems
            if checked.damaged_rows is not None:
                readable[shard] = checked.damaged_rows
    if decode:
        jobs = chain.from_iterable(_decoding_jobs(dataset, *shard, workers) for shard in readable.items())
        with progress.progress("Decoding"), closing(ordered_map(_decode, jobs, workers)) as results:
            for found in results:
                yield from found


def index_problem(dataset: Dataset, workers: int, part: Part = WHOLE) -> str | None:
    """Return a message if the index is damaged or points outside the dataset, and otherwise None."""
    _dataset[:] = [dataset]
    manifest = dataset.manifest
    # Opening trusts an earlier check of a large or remote file. Pages are checked whenever they are read.
    is_paged = isinstance(dataset.index.rows, PagedTable)
    for file in manifest.index:
        if part.has(0) and (file.name == index.PAGES or not is_paged):
            path = Current(dataset.path, manifest, dataset.is_pending).folder_of(file.name) / file.name
            with path.open("rb") as opened:
                if not file.matches(opened):
                    return f"{path}: does not match its checksum"
    longest = max(len(dataset.index.rows), len(dataset.index.members))
    starts = range(0, longest, _ENTRIES_AT_ONCE)[part.number :: part.parts]
    checks = ordered_map(_check_entries, starts, min(workers, len(starts)))
    with progress.progress("Checking the index", len(starts)), closing(checks):
        return next(filter(None, checks), None)


def _check_entries(start: int) -> str | None:
    """Check the stretch of each table that begins at `start`, and return a message if one is wrong."""
    dataset = _dataset[0]
    manifest = dataset.manifest
    try:
        rows = dataset.index.rows.take(start, _ENTRIES_AT_ONCE)
        members = dataset.index.members.take(start, _ENTRIES_AT_ONCE)
    except UserError as error:
        return str(error)
    tick()
    shards = members["shard"]
    fits = (
        (rows["first"] + rows["count"]).max(initial=0) <= len(dataset.index.members)
        and members["name"].max(initial=0) < len(manifest.members)
        and shards.max(initial=0) < len(manifest.shards)
        and (shards[:-1] <= shards[1:]).all()
    )
    if fits and len(members):
        sizes = np.array([shard.bytes for shard in manifest.shards[shards[0] : shards[-1] + 1]], np.uint64)
        fits = (members["offset"] + members["size"] <= sizes[shards - shards[0]]).all()
    return None if fits else f"{dataset.path}: its index does not fit its manifest"


def _records(shard: ShardIndex) -> tuple[np.ndarray, np.ndarray]:
    """Return the first member and the first row of each of a shard's records."""
    first_members, places = np.unique(shard.rows["first"], return_index=True)
    return first_members, shard.row_numbers[places]


def _check_shard(number: int) -> _Checked:
    """Read a shard once, and check both its own checksum and those of its members."""
    dataset = _dataset[0]
    path = dataset.files.path(number)
    expected = dataset.manifest.shards[number]
    try:
        dataset.files.check(number)
    except UserError as error:
        return _Checked([str(error)], None)
    shard = dataset.index.of_shard(number)
    sums: dict[tuple[int, int], int] = {}
    with path.open("rb") as opened:
        file = Checksummed(opened)
        for offset, size in sorted(set(shard.members[["offset", "size"]].tolist())):
            tick(0)
            file.seek(offset)
            sums[offset, size] = crc32(file.read(size))
        is_intact = file.read_to_end().stored(expected.name) == expected
    found = [] if is_intact else [f"{path}: does not match its checksum"]
    first_members, rows = _records(shard)
    damaged = {}
    for position, (name, _, offset, size, crc) in enumerate(shard.members.tolist()):
        if sums[offset, size] != crc:
            row = int(rows[np.searchsorted(first_members, position, "right") - 1])
            damaged[row] = dataset.manifest.members[name]
    for row, name in damaged.items():
        what = "its tar header" if name == index.LONG_HEADER else f"the {name} member"
        found.append(dataset[row].describe(f"{what} does not match its checksum"))
    tick()
    return _Checked(found, list(damaged))


def _decoding_jobs(dataset: Dataset, shard: int, damaged_rows: list[int], workers: int) -> list[np.ndarray]:
    """Return one row for each intact record of a shard, in enough parts to keep the workers busy."""
    _, rows = _records(dataset.index.of_shard(shard))
    intact = rows[~np.isin(rows, damaged_rows)]
    return np.array_split(intact, max(workers, len(intact) // _DECODED_AT_ONCE))


def _decode(rows: np.ndarray) -> list[str]:
    """Decode these rows, and return a message for each that fails."""
    found = []
    for sample in _dataset[0].samples(rows.tolist()):
        try:
            _decode_sample(sample)
        except BadSample as error:
            found.append(sample.describe(error))
        tick()
    return found


def _decode_sample(sample: Sample) -> None:
    """Decode a sample's fields, video and images, and raise BadSample at the first failure."""
    _ = sample.fields
    if sample.video:
        sample.video.check()
    for name in filter(None, [*sample.frames, *sample.masks, sample.photo]):
        with placed(f"its {name} member is unusable"):
            pictures.decode(sample.read([name])[0])
