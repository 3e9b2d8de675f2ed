"""Index existing tars where they are."""

import re
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from data_tools.adopt.missing import first_present, gaps, missing_tars
from data_tools.adopt.samples import TarFormat, TarSample
from data_tools.adopt.tars import KeyEnd, compression_of
from data_tools.errors import BadSample, UserError
from data_tools.packing.assembly import Assembly
from data_tools.packing.contents import Contents, ContentsBuilder
from data_tools.packing.output import Output, open_output
from data_tools.packing.skips import Budget
from data_tools.shards import index, mapping
from data_tools.shards.manifest import UNFINISHED
from data_tools.storage.checksums import Checksummed
from data_tools.storage.location import Location, reference, stamp_of
from data_tools.storage.overlap import check_no_overlap
from data_tools.util import progress
from data_tools.util.parallel import ordered_map, tick
from data_tools.util.parts import WHOLE, Part


def adopt(
    tars: Sequence[Location],
    out: Location,
    *,
    fields: Sequence[str] = (),
    optional: Sequence[str] = (),
    key_end: KeyEnd | None = None,
    skip_bad: int = 0,
    workers: int = 1,
    overwrite: bool = False,
    part: Part | None = None,
) -> None:
    """Write an index over existing tars, so that they open as a dataset. This is `ds-shard index`.

    Args:
        tars: Uncompressed WebDataset tars.
        out: The folder for the index, which may be the tars' own.
        fields: Which member each field comes from, as `NAME=MEMBER`.
        optional: Fields that a sample may lack.
        key_end: Which dot of a file's name ends its key. By default it is detected.
        skip_bad: How many bad samples and missing tars to leave out.
        workers: Processes to use.
        overwrite: Whether an index in `out` may be replaced.
        part: If given, only this share of the tars is read, for the whole command to find and publish.
    """
    # An index changes no tar, so it may lie among them. Only its work folder is ever emptied.
    check_no_overlap(out / UNFINISHED, tars)
    first = first_present(tars, skip_bad)
    _refuse_compressed(first)
    with first.open("rb") as file:
        tar_format = TarFormat.detect(Checksummed(file), first, fields, optional, key_end)
    is_among_tars = not re.search(r"^/|^\.\./|://", reference(first, out))
    numbers = {tar: number for number, tar in enumerate(tars) if (part or WHOLE).has(number)}
    with open_output(
        out, overwrite, borrows_shards=True, may_share=is_among_tars, is_part=bool(part)
    ) as output:
        assembly = Assembly(output, Budget(skip_bad))
        for tar, skip in missing_tars(list(numbers)):
            assembly.skipped.add(skip)
            del numbers[tar]
        results = ordered_map(
            partial(_index, output, tar_format), numbers.items(), min(workers, len(numbers))
        )
        with progress.progress("Indexing tars", len(numbers)), closing(results):
            for contents in results:
                assembly.add(contents)
        if not part:
            for skip in gaps(tars):
                assembly.skipped.add(skip)
            manifest = assembly.finish()
            manifest.mapping = mapping.trimmed(tar_format.mapping, manifest.members)
            output.publish(manifest)


def _refuse_compressed(tar: Location) -> None:
    """Refuse a compressed tar, whose members cannot be read by offset."""
    compression = compression_of(tar)
    if compression:
        raise UserError(
            f"{tar}: is compressed with {compression}, so it cannot be read by offset; "
            "repack it with `ds-shard pack webdataset`"
        )


def _index(output: Output, tar_format: TarFormat, job: tuple[Location, int]) -> Contents:
    """Scan one numbered tar, unless an earlier command did, and return its contents."""
    tar, number = job
    name = reference(tar, output.folder)

    def scan() -> Contents:
        _refuse_compressed(tar)
        contents = ContentsBuilder()
        with tar.open("rb") as opened:
            file = Checksummed(opened)
            for sample in tar_format.samples(file, tar):
                if isinstance(sample, BadSample):
                    contents.bad.append(str(sample))
                else:
                    rows = [(index.key_annotation(sample.key), set(sample.fields))]
                    contents.add(sample.roles.group, _members(sample), rows)
            return contents.finish(file.read_to_end().stored(name))

    contents = output.once(number, repr((name, stamp_of(tar), tar_format)), scan)
    tick()
    return contents


def _members(sample: TarSample) -> list[tuple[str, int, int, int]]:
    """Return the name, offset, size and CRC of each member, as the index stores them."""
    found = [(name, stored.offset, stored.size, stored.crc) for name, stored in sample.members.items()]
    # The reader takes a sample's key from the header of its first member.
    header = next(iter(sample.members.values())).header
    return [(index.LONG_HEADER, *header), *found] if header else found
