"""Read a compressed file as if it were plain. Its first bytes say how it was compressed, not its name."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from data_tools.errors import UserError, first_line

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_STARTS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "ZIP": rb"PK\x03\x04",
}


@contextmanager
def decompressed(raw: io.BufferedReader, origin: object) -> Iterator[io.BufferedReader]:
    """Yield an open file's content. Damage that is met inside the block is an error that names `origin`."""
    head = raw.peek(10)
    kind = next((kind for kind, start in _STARTS.items() if re.match(start, head)), None)
    if kind is None:
        yield raw
        return
    try:
        with io.BufferedReader(_open(kind, raw, origin)) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None):  # A disk failed, and not the stream.
            raise
        raise UserError(f"{origin}: is not a whole {kind} file: {first_line(error)}") from None


def _open(kind: str, raw: io.BufferedReader, origin: object) -> Any:
    if kind == "Zstandard":
        import pyarrow  # Python has no such module before 3.14.

        return pyarrow.CompressedInputStream(raw, "zstd")
    if kind == "ZIP":
        return _only_member(zipfile.ZipFile(raw), origin)
    return {"gzip": gzip, "bzip2": bz2, "xz": lzma}[kind].open(raw)


def _only_member(archive: zipfile.ZipFile, origin: object) -> Any:
    """Open the one file that a ZIP archive holds."""
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if {"xl/workbook.xml", "content.xml"} & set(names):
        raise UserError(f"{origin}: is a workbook; save its sheet as CSV")
    if len(names) != 1:
        raise UserError(f"{origin}: is an archive of {len(names)} files; extract it first")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # It has a password, or an unusual compression.
        raise UserError(f"{origin}: cannot be read; extract it first: {first_line(error)}") from None
