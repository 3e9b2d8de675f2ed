"""Turn a source into a dataset: shards in parallel, then the index and the manifest."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.index import IndexWriter
from data_tools.manifest import Manifest
from data_tools.parallel import ordered_map
from data_tools.record import Record, Skip, Source
from data_tools.shard import Shard, ShardWriter

SKIPPED = "skipped.jsonl"
BAD_ROW = "bad row"


@dataclass(frozen=True)
class PackOptions:
    workers: int = 1
    shard_bytes: int = 256 << 20
    shard_records: int = 10_000
    skip_bad: int = 0


@dataclass
class _Job:
    path: Path
    first_key: int
    tickets: list[Any]
    load: Callable[[Any], Record]
    skip_bad: int


def write_dataset(
    source: Source[Any], folder: Path, options: PackOptions, advance: Callable[[int], object] = lambda _: None
) -> Manifest:
    """Fill the empty `folder`. The bytes written do not depend on the number of workers."""
    manifest = Manifest(attributes=source.attributes)
    index, skipped, fields = IndexWriter(folder), _SkipLog(folder / SKIPPED), Counter[str]()
    skipped.extend(source.skipped)
    with closing(
        ordered_map(_write_shard, _plan_shards(source, folder, options), options.workers)
    ) as results:
        for shard, bad in results:
            allowed = options.skip_bad - skipped.counts[BAD_ROW]
            if len(bad) > allowed:
                raise UserError(f"{bad[allowed]}\n{_budget_hint(options.skip_bad)}")
            skipped.extend(Skip(BAD_ROW, message) for message in bad)
            advance(shard.records + len(bad))
            if not shard.records:
                (folder / shard.file.name).unlink()
                continue
            index.add(len(manifest.shards), shard.names, shard.members, shard.rows)
            manifest.shards.append(shard.file)
            manifest.records += shard.records
            fields += shard.fields
    if not manifest.records:
        raise UserError("nothing to pack: " + "; ".join(skipped.examples.values() or ["the source is empty"]))
    manifest.groups, manifest.samples = index.groups, sum(index.groups.values())
    manifest.fields, manifest.skipped = dict(sorted(fields.items())), dict(+skipped.counts)
    manifest.members, manifest.index = list(index.names), index.finish()
    manifest.write(folder)
    return manifest


def _budget_hint(skip_bad: int) -> str:
    if skip_bad:
        return f"That is more bad rows than --skip-bad {skip_bad} allows."
    return "Pass --skip-bad N to leave out up to N such rows."


def _plan_shards(source: Source[Any], folder: Path, options: PackOptions) -> Iterator[_Job]:
    job, number, filled = None, 0, 0
    for key, (ticket, size) in enumerate(source.tickets):
        if job and (filled + size > options.shard_bytes or len(job.tickets) == options.shard_records):
            yield job
            job, number, filled = None, number + 1, 0
        job = job or _Job(folder / f"shard-{number:06d}.tar", key, [], source.load, options.skip_bad)
        job.tickets.append(ticket)
        filled += size
    if job:
        yield job


def _write_shard(job: _Job) -> tuple[Shard, list[str]]:
    bad: list[str] = []
    with job.path.open("wb") as file:
        writer = ShardWriter(file)
        for key, ticket in enumerate(job.tickets, job.first_key):
            try:
                # Keys are generated: a dot in a source's id would make WebDataset merge samples.
                writer.add(f"{key:09d}", job.load(ticket))
            except BadSample as error:
                bad.append(str(error))
                if len(bad) > job.skip_bad:
                    break
        return writer.finish(), bad


class _SkipLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}

    def extend(self, skips: Iterable[Skip]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            for skip in skips:
                self.counts[skip.cause] += 1
                self.examples.setdefault(skip.cause, skip.detail)
                file.write(json.dumps(asdict(skip)) + "\n")
        if not self.examples:
            self.path.unlink()
