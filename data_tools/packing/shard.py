"""Write one tar shard and note where each member landed."""

import json
import tarfile
from itertools import groupby
from typing import IO

from zlib_ng.zlib_ng import crc32

from data_tools.errors import BadSample
from data_tools.packing.contents import Contents, ContentsBuilder
from data_tools.shards.index import NO_ANNOTATION
from data_tools.shards.mapping import MAX_FIELD_BYTES
from data_tools.shards.record import FIELDS_MEMBER, Record, group_of
from data_tools.storage.checksums import Checksummed

_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BEFORE_SIZE, _TIME, _AFTER_SUM = _BLANK[100:124], _BLANK[135:148], _BLANK[154:]
_FIXED_SUM = sum(_BEFORE_SIZE + _TIME + b" " * 8 + _BLANK[156:])
_encode = json.JSONEncoder(separators=(",", ":")).encode


def tar_header(name: str, size: int) -> bytes:
    """What `tarfile` would write, ten times as fast for the short names that nearly all members have."""
    if len(name) > 100 or not name.isascii():
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8")
    text, digits = name.encode(), b"%011o" % size
    checksum = b"%06o" % (_FIXED_SUM + sum(text) + sum(digits))
    return b"".join((text.ljust(100, b"\0"), _BEFORE_SIZE, digits, _TIME, checksum, _AFTER_SUM))


class ShardWriter:
    """Plain ustar with fixed times and owners, so equal records give equal bytes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._contents = Checksummed(file), ContentsBuilder()
        self.bad = self._contents.bad

    def add(self, key: str, record: Record) -> None:
        fields = {**record.fields, "annotations": record.annotations} if record.annotations else record.fields
        if len(text := _encode(fields).encode()) > MAX_FIELD_BYTES:
            raise BadSample(f"its fields are over the {MAX_FIELD_BYTES >> 20} MiB limit")
        members = [self._write(key, *member) for member in ((FIELDS_MEMBER, text), *record.media())]

        def sample(at: int) -> tuple[int, set[str]]:
            return at, record.fields.keys() | record.annotations[at].keys()

        for (frames, photo, group), same in groupby(record.windows, lambda window: window[1:]):
            own = [*frames, *([] if photo is None else [len(record.frames) + photo])]
            own += [len(record.frames) + len(record.photos) + position for position in frames if record.masks]
            chosen = [members[0], *(members[1 + position] for position in own)]
            samples = [sample(window.annotation) for window in same]
            self._contents.add(group or group_of(len(frames), False), chosen, samples, record.tags)
        if not record.windows:
            samples = list(map(sample, record.samples)) or [(NO_ANNOTATION, set(record.fields))]
            self._contents.add(record.group, members, samples)

    def finish(self, name: str) -> Contents:
        self._file.write(bytes(2 * tarfile.BLOCKSIZE))
        return self._contents.finish(self._file.stored(name))

    def _write(self, key: str, name: str, payload: bytes) -> tuple[str, int, int, int]:
        self._file.write(tar_header(f"{key}.{name}", len(payload)))
        offset = self._file.tell()
        self._file.write(payload)
        self._file.write(bytes(-len(payload) % tarfile.BLOCKSIZE))
        return name, offset, len(payload), crc32(payload)
