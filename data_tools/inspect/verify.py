"""Check a dataset's index, the checksum of every shard and member, and if asked that every sample decodes."""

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

# Workers inherit it when they are forked, which saves opening it for every job.
_dataset: list[Dataset] = []


def problems(dataset: Dataset, decode: bool, workers: int) -> Iterator[str]:
    if found := list(_index_problems(dataset)):
        yield from found
        return
    _dataset[:] = [dataset]
    firsts, rows = np.unique(dataset.rows["first"], return_index=True)  # A row per record, in stored order.
    shards = dataset.members["shard"][firsts]
    by_shard = np.split(rows, np.searchsorted(shards, range(1, len(dataset.manifest.shards))))
    sound = []
    checks = ordered_map(_check_shard, enumerate(by_shard), min(workers, len(by_shard)))
    with progress.progress("Checking shards", len(by_shard)), closing(checks):
        for found, intact in checks:
            yield from found
            sound.append(intact)
    if decode:
        rows = np.concatenate(sound)
        parts = np.array_split(rows, max(workers, len(rows) // _DECODED_AT_ONCE))
        with (
            progress.progress("Decoding", len(rows)),
            closing(ordered_map(_decode, parts, workers)) as results,
        ):
            for found in results:
                yield from found


def _index_problems(dataset: Dataset) -> Iterator[str]:
    content, rows, members = dataset.manifest, dataset.rows, dataset.members
    for file in content.index:  # Opening trusts an earlier reading of a large or remote file.
        path = Current(dataset.path, content, dataset.is_pending).folder_of(file.name) / file.name
        with path.open("rb") as opened:
            if Checksummed(opened).read_to_end().stored(file.name) != file:
                yield f"{path}: does not match its checksum"
                return
    sizes = np.array([shard.bytes for shard in content.shards])
    if (
        (rows["first"] + rows["count"]).max(initial=0) > len(members)
        or members["name"].max(initial=0) >= len(content.members)
        or members["shard"].max(initial=0) >= len(sizes)
        or (members["offset"] + members["size"] > sizes[members["shard"]]).any()
    ):
        yield f"{dataset.path}: its index does not fit its manifest"


def _check_shard(job: tuple[int, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """The shard's problems, and those of its rows whose bytes are right."""
    (dataset,), (shard, rows) = _dataset, job
    path, expected = dataset.files.path(shard), dataset.manifest.shards[shard]
    firsts = dataset.rows["first"][rows]
    members = dataset.members[firsts[0] : firsts[-1] + dataset.rows["count"][rows[-1]]]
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
        found = (
            []
            if file.read_to_end().stored(expected.name) == expected
            else [f"{path}: does not match its checksum"]
        )
    damaged = {}
    for at, (name, _, offset, size, crc) in enumerate(members.tolist(), int(firsts[0])):
        if sums[offset, size] != crc:
            damaged[int(rows[np.searchsorted(firsts, at, "right") - 1])] = dataset.manifest.members[name]
    for row, name in damaged.items():
        what = "its tar header" if name == index.LONG_HEADER else f"the {name} member"
        found.append(dataset[row].describe(f"{what} does not match its checksum"))
    tick()
    return found, np.setdiff1d(rows, list(damaged)).astype(int)


def _decode(rows: np.ndarray) -> list[str]:
    found = []
    for sample in _dataset[0].samples(rows.tolist()):
        try:
            _decode_sample(sample)
        except BadSample as error:
            found.append(sample.describe(error))
        tick()
    return found


def _decode_sample(sample: Sample) -> None:
    _ = sample.fields
    if sample.video:
        sample.video.check()
    for name in filter(None, [*sample.frames, *sample.masks, sample.photo]):
        with placed(f"its {name} member is unusable"):
            pictures.decode(*sample.read([name]))
