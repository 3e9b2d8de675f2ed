"""Write the uncompressed ZIP64 archive that a PyTorch file is.

`zipfile` would checksum every byte a second time, and took 2.3 times the CPU time to write 200 MB.
"""

import struct
from collections.abc import Iterable
from typing import Any

from zlib_ng.zlib_ng import crc32_combine

from ds_train.tensors.checksums import ChecksumWriter

# As torch aligns its records, for mmap.
_ALIGNMENT = 64
# ZIP 4.5 introduced ZIP64.
_VERSION = 45
# In a 32-bit field, this says that the value is in a ZIP64 field.
_SEE_ZIP64 = 0xFFFFFFFF
# In both of a record's headers: the version, the flag "sizes follow", no compression, and the earliest date.
_FIXED = struct.pack("<5H", _VERSION, 0x08, 0, 0, 0x21)


def write_zip(file: ChecksumWriter, records: Iterable[tuple[str, Iterable[Any]]]) -> None:
    """Write an archive of records, each of which is a name and its bytes in chunks."""
    entries = [_write_record(file, name.encode(), chunks) for name, chunks in records]
    start = file.checksum["bytes"]
    directory = b"".join(entries)
    count = len(entries)
    end = struct.pack("<Q2H2L4Q", 44, _VERSION, _VERSION, 0, 0, count, count, len(directory), start)
    locator = struct.pack("<LQL", 0, start + len(directory), 1)
    old_end = struct.pack("<4H2LH", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
    file.write(directory + b"PK\x06\x06" + end + b"PK\x06\x07" + locator + b"PK\x05\x06" + old_end)


def _write_record(file: ChecksumWriter, name: bytes, chunks: Iterable[Any]) -> bytes:
    """Write one record's header, bytes and sizes, and return its entry for the directory."""
    offset = file.checksum["bytes"]
    padding = -(offset + 54 + len(name)) % _ALIGNMENT  # The header and extra fields take 54 bytes.
    extra = struct.pack("<2H2Q2sH", 1, 16, 0, 0, b"FB", padding) + bytes(padding)
    sizes = struct.pack("<3L2H", 0, _SEE_ZIP64, _SEE_ZIP64, len(name), len(extra))
    file.write(b"PK\x03\x04" + _FIXED + sizes + name + extra)

    before = file.checksum
    for chunk in chunks:
        file.write(chunk)
    size = file.checksum["bytes"] - before["bytes"]
    # A CRC is linear, so the record's follows from the file's before and after it.
    crc = file.checksum["crc32"] ^ crc32_combine(before["crc32"], 0, size)
    file.write(b"PK\x07\x08" + struct.pack("<L2Q", crc, size, size))

    extra = struct.pack("<2H3Q", 1, 24, size, size, offset)
    sizes = struct.pack("<3L5H2L", crc, _SEE_ZIP64, _SEE_ZIP64, len(name), len(extra), 0, 0, 0, 0, _SEE_ZIP64)
    return b"PK\x01\x02" + struct.pack("<H", _VERSION) + _FIXED + sizes + name + extra
