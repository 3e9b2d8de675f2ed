"""Pack a source into datasets: plan the order, write shards in parallel, then index and publish them."""

import hashlib
import math
import pickle
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from data_tools.errors import BadSample, UserError, at_place, placed
from data_tools.packing.assembly import Assembly
from data_tools.packing.contents import Contents
from data_tools.packing.conversion import Conversion
from data_tools.packing.inputs import refuse_output_among_images
from data_tools.packing.output import Output, open_outputs, publish_together, shard_name
from data_tools.packing.plan import Arrangement, Item, Plan
from data_tools.packing.shard_writer import ShardWriter
from data_tools.packing.skips import Budget
from data_tools.shards import manifest
from data_tools.shards.record import Record, Resources, Source, stored_size
from data_tools.storage.location import Location
from data_tools.storage.overlap import check_no_overlap
from data_tools.util import progress
from data_tools.util.parallel import ordered_map, threaded_map, tick
from data_tools.util.parts import WHOLE, Part
from data_tools.util.scratch import text_of

_SIZING_RECORDS = 16


@dataclass(frozen=True)
class PackOptions:
    """The options of `ds-shard pack` that every layout shares."""

    workers: int = 1
    shard_bytes: float = 256 << 20
    shard_records: int = 10_000
    skip_bad: int = 0
    overwrite: bool = False
    arrangement: Arrangement = field(default_factory=Arrangement)
    conversion: Conversion = field(default_factory=Conversion)
    # If given, only this share of the shards is written, for the whole command to find and publish.
    part: Part | None = None


@dataclass(frozen=True)
class _Job:
    """The entries of one shard. `first_key` is the first one's position in its split."""

    number: int
    first_key: int
    items: list[Item]


def write_dataset(source: Source[Any], out: Location, options: PackOptions) -> list[Location]:
    """Pack a source into `out`, and return the folder of each split.

    The bytes written do not depend on the number of workers. A rerun keeps the shards that a killed command
    had finished, or that its parts have. A part returns no folders.
    """
    splits = options.arrangement.splits(source)
    budget = Budget(options.skip_bad)
    if splits != [""] and (out / manifest.NAME).is_file():
        raise UserError(f"{out}: is a dataset itself; name a new folder for the splits")
    folders = [out / split if split else out for split in splits]
    for folder in folders:
        check_no_overlap(folder, source.inputs)
    source = refuse_output_among_images(source, folders)
    with ExitStack() as stack:
        outputs = stack.enter_context(open_outputs(folders, options.overwrite, is_part=bool(options.part)))
        assemblies = [Assembly(output, budget) for output in outputs]
        # Names of one length leave pickled tickets alike in all but the name.
        scratch_name = f"scratch-{options.part.number + 1 if options.part else 0:07d}"
        scratch = stack.enter_context(assemblies[0].output.scratch(scratch_name))
        if options.part:
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        resources = Resources(options.workers, scratch)
        part = options.part or WHOLE
        plan = Plan(source, resources, options.arrangement, assemblies[0].skipped)
        stack.callback(plan.close)
        load = partial(_load, source.load, options.conversion)
        limit = options.shard_bytes / (_size_ratio(plan, load) if options.conversion.changes_sizes else 1)
        with progress.progress("Packing", plan.counts.total() // part.parts):
            for split, assembly in zip(splits, assemblies, strict=True):
                shards = math.ceil(max(plan.counts[split] / options.shard_records, plan.sizes[split] / limit))
                workers = max(1, min(options.workers, math.ceil(shards / part.parts)))
                # With fewer shards than workers, threads share a shard's decoding, if there is much of it.
                threads = options.workers // workers if options.conversion != Conversion() else 1
                work = partial(_write_shard, assembly.output, load, options, threads, scratch.name)
                jobs = _cut_into_shards(plan.items(split), limit, options.shard_records)
                own_jobs = (job for job in jobs if part.has(job.number))
                for contents in stack.enter_context(closing(ordered_map(work, own_jobs, workers))):
                    assembly.add(contents)
                assembly.manifest.attributes = source.attributes
                if not options.part:
                    assembly.finish()
        if options.part:
            return []
        publish_together([(assembly.output, assembly.manifest) for assembly in assemblies])
    return folders


def _load(load: Callable[[Any], Record], conversion: Conversion, item: Item) -> Record | BadSample:
    """Load and convert one record. A `BadSample` is returned, not raised, so that the rest go on."""
    with placed(text_of(item.place)):
        try:
            return conversion.apply(load(pickle.loads(item.ticket)))
        except BadSample as error:
            return error


def _size_ratio(plan: Plan, load: Callable[[Item], Record | BadSample]) -> float:
    """Estimate how conversion scales a record's bytes, since shards are cut before records are loaded."""
    before = after = 0
    for item in plan.examples(_SIZING_RECORDS):
        record = load(item)
        if isinstance(record, Record):
            before += item.size
            after += stored_size(
                (len(payload) for _, payload in record.media()), record.fields, record.annotations
            )
    return after / before if before else 1.0


def _cut_into_shards(items: Iterator[Item], max_bytes: float, max_records: int) -> Iterator[_Job]:
    """Cut a split's entries into consecutive shards that stay within both limits."""
    job = _Job(number=0, first_key=0, items=[])
    filled = 0
    for key, item in enumerate(items):
        if job.items and (filled + item.size > max_bytes or len(job.items) == max_records):
            yield job
            job = _Job(job.number + 1, first_key=key, items=[])
            filled = 0
        job.items.append(item)
        filled += item.size
    if job.items:
        yield job


def _write_shard(
    output: Output,
    load: Callable[[Item], Record | BadSample],
    options: PackOptions,
    threads: int,
    scratch_name: str,
    job: _Job,
) -> Contents:
    """Write one shard, unless an earlier command finished the same one, and return its contents."""
    name = shard_name(job.number)
    written = 0

    def write() -> Contents:
        """Load and write each record. Bad ones are left out, within the budget."""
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
        # Each part has a scratch folder of its own, which a ticket may name.
        digest.update((item.place + item.ticket).replace(scratch_name.encode(), b""))
    contents = output.once(job.number, digest.hexdigest(), write)
    tick(len(job.items) - written)
    return contents
