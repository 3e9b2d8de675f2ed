"""Read existing WebDataset tars, to shuffle, split or resize them, or because they are compressed."""

import bz2
import gzip
import hashlib
import lzma
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from data_tools.adopt.missing import first_present, gaps, missing_tars
from data_tools.adopt.samples import TarFormat, TarSample
from data_tools.adopt.tars import KeyEnd, compression_of, find_tars
from data_tools.errors import BadSample, UserError
from data_tools.media.labels import DrawnOn
from data_tools.packing.media_files import with_media
from data_tools.shards.mapping import PACKED, Roles, role_finder
from data_tools.shards.record import BAD_ROW, Entry, Record, Resources, Skip, Source, stored_size
from data_tools.sources import options
from data_tools.storage.checksums import Checksummed
from data_tools.storage.location import Location, stamp_of
from data_tools.util import tar_options
from data_tools.util.files import naming
from data_tools.util.parallel import ordered_map

_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_packed_roles = role_finder(PACKED)


class Ticket(NamedTuple):
    """Where one sample's members lie, and the role of each."""

    # The user's tar, or a plain copy of it.
    tar: str
    # The offset, size and CRC of each member.
    members: dict[str, tuple[int, int, int]]
    roles: Roles
    fields: dict[str, Any]
    drawn_on: DrawnOn | None


def source(
    shards: options.Shards,
    fields: tar_options.MemberFields = None,
    optional: options.Optional = None,
    key_ends: tar_options.KeyEnds = None,
    drawn_on: options.DrawnOn = None,
) -> Source[Ticket]:
    """WebDataset tars, compressed or not. To use plain ones as they are, see `ds-shard index`."""
    key_end = KeyEnd(key_ends) if key_ends else None
    tars = find_tars(shards, keep_missing=True)

    def entries(resources: Resources) -> Iterator[Entry[Ticket] | Skip]:
        """Detect the format from the first tar, and then list the tars in parallel."""
        first = first_present(tars, len(tars))
        missing = dict(missing_tars(tars))
        yield from missing.values()
        yield from gaps(tars)
        with _plain_copy(first, resources.scratch)[0].open("rb") as file:
            tar_format = TarFormat.detect(Checksummed(file), first, fields or [], optional or [], key_end)
        jobs = [(number, tar) for number, tar in enumerate(tars) if tar not in missing]
        scan = partial(_entries, tar_format, resources.scratch, drawn_on)
        with closing(ordered_map(scan, jobs, min(resources.workers, len(jobs)))) as results:
            for found in results:
                yield from found

    return Source(entries, _load, identify=_identify, inputs=tars)


def _plain_copy(tar: Location, scratch: Path) -> tuple[Path, str | None]:
    """Download or decompress a tar, if need be, because shuffling reads it by offset.

    Returns:
        A plain local file, and a message if the compressed stream was damaged.
    """
    compression = compression_of(tar)
    if isinstance(tar, Path) and not compression:
        return tar, None
    if compression and compression not in _OPENERS:
        raise UserError(f"{tar}: is compressed with {compression}; decompress it first")
    copy = scratch / hashlib.sha256(repr((str(tar), stamp_of(tar))).encode()).hexdigest()
    if not copy.exists():
        scratch.mkdir(parents=True, exist_ok=True)
        unfinished = copy.with_suffix(".partial")
        with tar.open("rb") as file, naming(unfinished), unfinished.open("wb") as out:
            try:
                shutil.copyfileobj(_OPENERS[compression](file) if compression else file, out)
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if getattr(error, "errno", None):  # The disk failed, and not the stream.
                    raise
                return unfinished, f"{tar}: its {compression} stream is damaged or cut short: {error}"
        unfinished.replace(copy)
    return copy, None


def _entries(
    tar_format: TarFormat, scratch: Path, drawn_on: DrawnOn | None, job: tuple[int, Location]
) -> list[Entry[Ticket] | Skip]:
    """List the samples of one numbered tar."""
    number, tar = job
    plain, damage = _plain_copy(tar, scratch)

    def entry(sample: TarSample) -> Entry[Ticket]:
        members = {name: (stored.offset, stored.size, stored.crc) for name, stored in sample.members.items()}
        ticket = Ticket(str(plain), members, sample.roles, sample.fields, drawn_on)
        size = stored_size(size for _, size, _ in members.values())
        # Keys may repeat from tar to tar.
        return Entry(f"{number}/{sample.key}", f"{tar}, key {sample.key}", ticket, size, sample.fields)

    with plain.open("rb") as file:
        samples = tar_format.samples(Checksummed(file), tar)
        found = [
            Skip(BAD_ROW, str(sample)) if isinstance(sample, BadSample) else entry(sample)
            for sample in samples
        ]
    if not damage:
        return found
    # The tar's own damage only follows from the stream's.
    rest = [item for item in found if isinstance(item, Entry) or not item.detail.startswith(f"{tar}: ")]
    return [Skip(BAD_ROW, damage), *rest]


def _identify(ticket: Ticket) -> list[bytes]:
    """Fingerprint each image by its size and CRC, which listing has found already."""
    return [b"%d %d" % ticket.members[name][1:] for name in ticket.roles.media]


def _load(ticket: Ticket) -> Record:
    """Read a sample's members into a record. Those without a role are kept as extras."""
    roles = ticket.roles
    payloads = {}
    with Path(ticket.tar).open("rb") as file:
        for name, (offset, size, _) in ticket.members.items():
            file.seek(offset)
            payloads[name] = file.read(size)
    media = [(name, payloads[name]) for name in roles.media]
    masks = [(name, payloads[name]) for name in roles.masks]
    used = {name for name, _ in media + masks} | roles.within_fields
    extras = {
        # Such a name would be taken for one of the record's own.
        f"source.{name}" if any(_packed_roles((name,))) else name: payload
        for name, payload in payloads.items()
        if name not in used
    }
    record = Record(ticket.fields, [], extras=extras)
    return with_media(record, media, masks, ticket.drawn_on, may_be_animated=roles.video is not None)
