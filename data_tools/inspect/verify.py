"""Check a dataset's index and every checksum for `ds-shard verify`, and if asked, decode every sample."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
from zlib_ng.zlib_ng import crc32

from data_tools.errors import BadSample, UserError, placed
from data_tools.media import pictures
from data_tools.reader import Dataset, Sample
from data_tools.shards import index
from data_tools.shards.pending import Current
from data_tools.storage.checksums import Checksummed
from data_tools.util import progress
from data_tools.util.parallel import ordered_map, tick

_DECODED_AT_ONCE = 512

# The dataset being checked. Forked workers inherit it, which saves opening it for every job.
_dataset: list[Dataset] = []


def problems(dataset: Dataset, decode: bool, workers: int) -> Iterator[str]:
    """Yield a message for each problem in a dataset, naming its shard and key.

    Args:
        dataset: What to check.
        decode: Whether to decode the images, videos and fields that match their checksums, too.
        workers: The number of processes to use.
    """
    index_problem = _index_problem(dataset)
    if index_problem:
        yield index_problem
        return
    _dataset[:] = [dataset]
    # Take one row for each record, in stored order.
    first_members, rows = np.unique(dataset.rows["first"], return_index=True)
    shards = dataset.members["shard"][first_members]
    by_shard = np.split(rows, np.searchsorted(shards, range(1, len(dataset.manifest.shards))))
    intact_rows = []
    checks = ordered_map(_check_shard, enumerate(by_shard), min(workers, len(by_shard)))
    with progress.progress("Checking shards", len(by_shard)), closing(checks):
        for found, intact in checks:
            yield from found
            intact_rows.append(intact)
    if decode:
        rows = np.concatenate(intact_rows)
        parts = np.array_split(rows, max(workers, len(rows) // _DECODED_AT_ONCE))
        with (
            progress.progress("Decoding", len(rows)),
            closing(ordered_map(_decode, parts, workers)) as results,
        ):
            for found in results:
                yield from found


def _index_problem(dataset: Dataset) -> str | None:
    """Return a message if the index is damaged or points outside the dataset, and otherwise None."""
    manifest = dataset.manifest
    for (
        file
    ) in manifest.index:  # Read each again, as opening trusts an earlier check of a large or remote one.
        path = Current(dataset.path, manifest, dataset.is_pending).folder_of(file.name) / file.name
        with path.open("rb") as opened:
            if not file.matches(opened):
                return f"{path}: does not match its checksum"
    members = dataset.members
    sizes = np.array([shard.bytes for shard in manifest.shards])
    points_outside = (
        (dataset.rows["first"] + dataset.rows["count"]).max(initial=0) > len(members)
        or members["name"].max(initial=0) >= len(manifest.members)
        or members["shard"].max(initial=0) >= len(sizes)
        or (members["offset"] + members["size"] > sizes[members["shard"]]).any()
    )
    return f"{dataset.path}: its index does not fit its manifest" if points_outside else None


def _check_shard(job: tuple[int, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """Read a shard once, and check both its own checksum and those of its members.

    Args:
        job: The shard's number, and one row for each of its records.

    Returns:
        The shard's problems, and those of the rows whose bytes are intact.
    """
    dataset = _dataset[0]
    shard, rows = job
    path = dataset.files.path(shard)
    expected = dataset.manifest.shards[shard]
    first_members = dataset.rows["first"][rows]
    members = dataset.members[first_members[0] : first_members[-1] + dataset.rows["count"][rows[-1]]]
    sums: dict[tuple[int, int], int] = {}
    try:
        dataset.files.check(shard)
    except UserError as error:
        return [str(error)], rows[:0]
    with path.open("rb") as opened:
        file = Checksummed(opened)
        for offset, size in sorted(set(members[["offset", "size"]].tolist())):
            tick(0)
            file.seek(offset)
            sums[offset, size] = crc32(file.read(size))
        is_intact = file.read_to_end().stored(expected.name) == expected
    found = [] if is_intact else [f"{path}: does not match its checksum"]
    damaged = {}
    for position, (name, _, offset, size, crc) in enumerate(members.tolist(), int(first_members[0])):
        if sums[offset, size] != crc:
            damaged[int(rows[np.searchsorted(first_members, position, "right") - 1])] = (
                dataset.manifest.members[name]
            )
    for row, name in damaged.items():
        what = "its tar header" if name == index.LONG_HEADER else f"the {name} member"
        found.append(dataset[row].describe(f"{what} does not match its checksum"))
    tick()
    return found, np.setdiff1d(rows, list(damaged)).astype(int)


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
            pictures.decode(*sample.read([name]))
