"""Read a member's name from its tar header."""

import io
import tarfile
from tarfile import BLOCKSIZE

# Positions in a ustar header.
_NAME, _CHECKSUM, _TYPE, _PREFIX = slice(0, 100), slice(148, 156), slice(156, 157), slice(345, 346)


def name_in(header: bytes) -> str | None:
    """Return the name in a member's whole header, or None if that is damaged.

    A short name is read directly, because `tarfile` takes as long as all the rest of reading a sample.
    """
    block = header[-BLOCKSIZE:]
    has_only_pax_times = header[_TYPE] == tarfile.XHDTYPE and b" path=" not in header
    if (len(header) == BLOCKSIZE or has_only_pax_times) and _is_plain(block):
        return block[_NAME].partition(b"\0")[0].decode(errors="surrogateescape")
    try:
        return tarfile.TarFile(fileobj=io.BytesIO(header), encoding="utf-8").next().name  # type: ignore[union-attr]
    except (tarfile.TarError, ValueError, AttributeError):
        return None


def _is_plain(block: bytes) -> bool:
    """Return whether a block is the intact header of a regular file, with all of its name in one field."""
    checksum = sum(block) - sum(block[_CHECKSUM]) + sum(b" " * 8)
    is_intact = block[_CHECKSUM].startswith(b"%06o" % checksum)
    return is_intact and block[_TYPE] == tarfile.REGTYPE and block[_PREFIX] == b"\0"
