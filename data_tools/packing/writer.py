"""Turn a source into datasets: a plan, shards in parallel, then each index and manifest."""

import hashlib
import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from data_tools.errors import BadSample, UserError, at_place, placed
from data_tools.packing.assembly import Assembly
from data_tools.packing.contents import Contents
from data_tools.packing.conversion import Conversion
from data_tools.packing.inputs import keeping_clear_of_pictures
from data_tools.packing.output import Output, open_outputs, publish_together, shard_name
from data_tools.packing.plan import Arrangement, Item, Plan
from data_tools.packing.shard import ShardWriter
from data_tools.packing.skips import Budget
from data_tools.shards import manifest
from data_tools.shards.record import Record, Resources, Source, stored_size
from data_tools.storage.location import Location
from data_tools.storage.overlap import check_apart
from data_tools.util import progress
from data_tools.util.parallel import ordered_map, threaded_map, tick
from data_tools.util.scratch import text_of

_SIZING_RECORDS = 16


@dataclass(frozen=True)
class PackOptions:
    workers: int = 1
    shard_bytes: float = 256 << 20
    shard_records: int = 10_000
    skip_bad: int = 0
    overwrite: bool = False
    arrangement: Arrangement = field(default_factory=Arrangement)
    conversion: Conversion = field(default_factory=Conversion)


@dataclass(frozen=True)
class _Job:
    number: int
    first_key: int
    items: list[Item]


def write_dataset(source: Source[Any], out: Location, options: PackOptions) -> list[Location]:
    """Returns the folder of each split. The bytes written do not depend on the number of workers."""
    splits, budget = options.arrangement.splits(source), Budget(options.skip_bad)
    if splits != [""] and (out / manifest.NAME).is_file():
        raise UserError(f"{out}: is a dataset itself; name a new folder for the splits")
    folders = [out / split if split else out for split in splits]
    for folder in folders:
        check_apart(folder, source.inputs)
    source = keeping_clear_of_pictures(source, folders)
    with ExitStack() as stack:
        outputs = stack.enter_context(open_outputs(folders, options.overwrite))
        assemblies = [Assembly(output, budget) for output in outputs]
        resources = Resources(options.workers, stack.enter_context(assemblies[0].output.scratch()))
        plan = stack.enter_context(
            closing(Plan(source, resources, options.arrangement, assemblies[0].skipped))
        )
        load = partial(_load, source.load, options.conversion)
        limit = options.shard_bytes / (_growth(plan, load) if options.conversion.changes_sizes else 1)
        with progress.progress("Packing", plan.counts.total()):
            for split, assembly in zip(splits, assemblies, strict=True):
                shards = math.ceil(max(plan.counts[split] / options.shard_records, plan.sizes[split] / limit))
                workers = max(1, min(options.workers, shards))
                # With fewer shards than workers, threads share a shard's decoding, if there is much of it.
                threads = options.workers // workers if options.conversion != Conversion() else 1
                work = partial(_shard, assembly.output, load, options, threads)
                jobs = _jobs(plan.items(split), limit, options.shard_records)
                for contents in stack.enter_context(closing(ordered_map(work, jobs, workers))):
                    assembly.add(contents)
                assembly.manifest.attributes = source.attributes
                assembly.finish()
        publish_together([(assembly.output, assembly.manifest) for assembly in assemblies])
    return folders


def _load(load: Callable[[Any], Record], conversion: Conversion, item: Item) -> Record | BadSample:
    with placed(text_of(item.place)):
        try:
            return conversion.apply(load(pickle.loads(item.ticket)))
        except BadSample as error:
            return error


def _growth(plan: Plan, load: Callable[[Item], Record | BadSample]) -> float:
    """How conversion changes a record's size. Shards are cut before their records are made."""
    before = after = 0
    for item in plan.examples(_SIZING_RECORDS):
        if isinstance(record := load(item), Record):
            before += item.size
            after += stored_size(
                (len(payload) for _, payload in record.media()), record.fields, record.annotations
            )
    return after / before if before else 1.0


def _jobs(items: Iterator[Item], most_bytes: float, most_records: int) -> Iterator[_Job]:
    job, filled = _Job(0, 0, []), 0
    for key, item in enumerate(items):
        if job.items and (filled + item.size > most_bytes or len(job.items) == most_records):
            yield job
            job, filled = _Job(job.number + 1, key, []), 0
        job.items.append(item)
        filled += item.size
    if job.items:
        yield job


def _shard(
    output: Output, load: Callable[[Item], Record | BadSample], options: PackOptions, threads: int, job: _Job
) -> Contents:
    name, written = shard_name(job.number), 0

    def write() -> Contents:
        nonlocal written
        with output.create(name) as file, closing(threaded_map(load, job.items, threads)) as records:
            writer = ShardWriter(file)
            for written, (item, record) in enumerate(zip(job.items, records, strict=True), 1):
                try:
                    if isinstance(record, BadSample):
                        raise record
                    # Keys are generated: a dot in a source's id would make WebDataset merge samples.
                    writer.add(f"{job.first_key + written - 1:09d}", record)
                except BadSample as error:
                    writer.bad.append(at_place(text_of(item.place), error))
                    if len(writer.bad) > options.skip_bad:
                        raise Budget(options.skip_bad).error(writer.bad[-1]) from None
                tick()
            return writer.finish(name)

    digest = hashlib.sha256(repr((job.first_key, options.conversion)).encode())
    for item in job.items:
        digest.update(item.place + item.ticket)
    contents = output.once(job.number, digest.hexdigest(), write)
    tick(len(job.items) - written)
    return contents
