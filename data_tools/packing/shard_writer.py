"""Write one tar shard and note where each member landed."""

import json
import tarfile
from itertools import groupby
from typing import IO

from zlib_ng.zlib_ng import crc32

from data_tools.errors import BadSample
from data_tools.media.mask_frames import labelled_frames
from data_tools.packing.contents import Contents, ContentsBuilder
from data_tools.shards.index import NO_ANNOTATION
from data_tools.shards.mapping import MAX_FIELD_BYTES
from data_tools.shards.record import FIELDS_MEMBER, Record, group_of
from data_tools.storage.checksums import Checksummed

# The parts of a ustar header that are the same for every member.
_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BEFORE_SIZE, _TIME, _AFTER_SUM = _BLANK[100:124], _BLANK[135:148], _BLANK[154:]
_FIXED_SUM = sum(_BEFORE_SIZE + _TIME + b" " * 8 + _BLANK[156:])
_encode = json.JSONEncoder(separators=(",", ":")).encode


def tar_header(name: str, size: int) -> bytes:
    """Return the header that `tarfile` would write for a member.

    Short ASCII names fill in a template, because `TarInfo.tobuf` takes 30 µs a member, and this 1.4.
    """
    if len(name) > 100 or not name.isascii():
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8")
    encoded_name = name.encode()
    octal_size = b"%011o" % size
    checksum = b"%06o" % (_FIXED_SUM + sum(encoded_name) + sum(octal_size))
    return b"".join((encoded_name.ljust(100, b"\0"), _BEFORE_SIZE, octal_size, _TIME, checksum, _AFTER_SUM))


class ShardWriter:
    """Write records to a plain ustar file, with fixed times and owners, so equal records give equal bytes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = Checksummed(file)
        self._contents = ContentsBuilder()
        self.bad = self._contents.bad

    def add(self, key: str, record: Record) -> None:
        """Write a record's fields and media as members named `KEY.NAME`, and index its samples."""
        fields = {**record.fields, "annotations": record.annotations} if record.annotations else record.fields
        text = _encode(fields).encode()
        if len(text) > MAX_FIELD_BYTES:
            raise BadSample(f"its fields are over the {MAX_FIELD_BYTES >> 20} MiB limit")
        members = [self._write(key, *member) for member in ((FIELDS_MEMBER, text), *record.media())]

        def sample(annotation: int) -> tuple[int, set[str]]:
            return annotation, record.fields.keys() | record.annotations[annotation].keys()

        # The members are the fields, then the frames, the photos and the masks.
        first_photo = 1 + len(record.frames)
        first_mask = first_photo + len(record.photos)
        labelled = (
            labelled_frames(record.fields, len(record.frames), len(record.masks)) if record.windows else ()
        )
        masks = dict(zip(labelled, members[first_mask:], strict=False))
        for (frames, photo, group), same in groupby(record.windows, lambda window: window[1:]):
            chosen = [members[0], *(members[1 + frame] for frame in frames)]
            if photo is not None:
                chosen.append(members[first_photo + photo])
            chosen += [masks[frame] for frame in frames if frame in masks]
            samples = [sample(window.annotation) for window in same]
            self._contents.add(group or group_of(len(frames), False), chosen, samples, record.tags)
        if not record.windows:
            samples = list(map(sample, record.samples)) or [(NO_ANNOTATION, set(record.fields))]
            self._contents.add(record.group, members, samples)

    def finish(self, name: str) -> Contents:
        """End the tar, and return its contents under the file name `name`."""
        self._file.write(bytes(2 * tarfile.BLOCKSIZE))
        return self._contents.finish(self._file.stored(name))

    def _write(self, key: str, name: str, payload: bytes) -> tuple[str, int, int, int]:
        """Write one member, and return its name, offset, size and CRC."""
        self._file.write(tar_header(f"{key}.{name}", len(payload)))
        offset = self._file.tell()
        self._file.write(payload)
        self._file.write(bytes(-len(payload) % tarfile.BLOCKSIZE))
        return name, offset, len(payload), crc32(payload)
