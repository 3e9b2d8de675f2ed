"""Find where each row of a TSV starts, from its line index or by reading it."""

import codecs
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

from data_tools.errors import UserError
from data_tools.util import pickles
from data_tools.util.files import text_lines, too_large
from data_tools.util.parallel import ordered_map

MAX_ROW_BYTES = 256 << 20
MAX_ID_BYTES = 1024
MAX_ID_MAP_BYTES = 1 << 30
_SCAN_BYTES = 32 << 20
_PROBE_ROWS = 4096


class Row(NamedTuple):
    """Where a row lies in its TSV, in bytes, and the id in its first column."""

    offset: int
    size: int
    id: str


class StaleIndex(UserError):
    """A line index that does not describe its TSV."""


def scanned_rows(path: Path, workers: int) -> Iterator[Row]:
    """Find the rows by reading the whole file, a stretch in each worker."""
    starts = range(0, path.stat().st_size, _SCAN_BYTES)
    return chain.from_iterable(ordered_map(partial(_scan, path), starts, min(workers, len(starts))))


def find_rows(path: Path, workers: int) -> Iterator[Row]:
    """Find the rows from the TSV's line index, or by reading the whole file if it has none.

    With an index, only the start of each row is read.

    Raises:
        StaleIndex: If an offset in the index does not start the next row.
    """
    candidates = (path.with_suffix(".lineidx.8b"), path.with_suffix(".lineidx"))
    index = next((index for index in candidates if index.is_file() and index.stat().st_size), None)
    if not index:
        return scanned_rows(path, workers)
    spans = enumerate(pairwise(chain(_offsets(index), [path.stat().st_size])), 1)
    batches = iter(lambda: list(islice(spans, _PROBE_ROWS)), [])
    small = index.stat().st_size < 8 * _PROBE_ROWS
    return chain.from_iterable(ordered_map(partial(_probe, path, index), batches, 1 if small else workers))


def read_id_map(path: Path) -> dict[str, int]:
    """Read the byte offset of each id from an `.id2lineidx.pkl`, without running the pickle."""
    if path.stat().st_size > MAX_ID_MAP_BYTES:
        raise too_large(path, MAX_ID_MAP_BYTES)
    with path.open("rb") as file:
        offsets = pickles.load(file, path)
    if isinstance(offsets, pickles.Inert) or not isinstance(offsets, dict):
        raise UserError(f"{path}: expected a plain dictionary from id to byte offset")
    for name, offset in offsets.items():
        if not isinstance(name, str | int) or not isinstance(offset, int) or not 0 <= offset < 1 << 63:
            raise UserError(f"{path}: the entry for {name!r} is not a byte offset")
    return {str(name): offset for name, offset in offsets.items()}


def _offsets(index: Path) -> Iterator[int]:
    """Yield a line index's offsets, which are 8-byte integers or lines of text."""
    if index.suffix == ".8b":
        with index.open("rb") as file:
            while entry := file.read(8):
                yield int.from_bytes(entry, "little")
        return
    for number, line in text_lines(index):
        if not line.isdecimal() or len(line) > 19:
            raise StaleIndex(f"{index}, line {number}: {line[:40]!r} is not a byte offset")
        yield int(line)


def separator_of(line: bytes) -> bytes:
    """Return a row's separator: a tab, or else the comma or semicolon that a spreadsheet put after the id.

    `csv.Sniffer` would have to decode whole rows, each of which holds megabytes of frames.
    """
    head = line[: MAX_ID_BYTES + 1]
    other = None if b"\t" in head else re.search(rb"[,;]", head)
    return other[0] if other else b"\t"


def _row_id(head: bytes) -> str:
    name = head[: MAX_ID_BYTES + 1].removeprefix(codecs.BOM_UTF8).partition(separator_of(head))[0]
    return name.decode(errors="replace").strip().strip('"')


def _is_blank(line: bytes) -> bool:
    return not line.removeprefix(codecs.BOM_UTF8).strip()


def read_line(file: BinaryIO, path: Path) -> bytes:
    """Read one line, refusing one that is over the limit for a row."""
    line = file.readline(MAX_ROW_BYTES + 1)
    if len(line) > MAX_ROW_BYTES:
        start = file.tell() - len(line)
        raise UserError(f"{path}, byte {start:,}: a row is over the {MAX_ROW_BYTES >> 20} MiB limit")
    return line


def _scan(path: Path, start: int) -> list[Row]:
    """Find the rows that begin in the stretch of the file from byte `start`."""
    rows = []
    with path.open("rb", buffering=1 << 20) as file:
        if start:
            file.seek(start - 1)
            read_line(file, path)
        while file.tell() < start + _SCAN_BYTES and (line := read_line(file, path)):
            if not _is_blank(line):
                rows.append(Row(file.tell() - len(line), len(line), _row_id(line)))
    return rows


def _probe(path: Path, index: Path, spans: list[tuple[int, tuple[int, int]]]) -> list[Row]:
    """Read the id of each numbered (start, stop) span, and check that the span is one row."""
    rows = []
    end_of_file = path.stat().st_size
    with path.open("rb") as file:
        for number, (start, stop) in spans:
            stale = StaleIndex(
                f"{index}, row {number}: byte {start:,} does not start the next row of {path.name}"
            )
            if not start < stop <= min(end_of_file, start + MAX_ROW_BYTES) or (number == 1 and start):
                raise stale
            # The last row is read whole, to notice rows appended since the index was written.
            size = stop - start if stop == end_of_file else min(stop - start, MAX_ID_BYTES + 1)
            head = os.pread(file.fileno(), size + 1, start - 1) if start else b"\n" + file.read(size)
            if not head.startswith(b"\n") or b"\n" in head.strip():
                raise stale
            if not _is_blank(head[1:]):
                rows.append(Row(start, stop - start, _row_id(head[1:])))
    return rows
