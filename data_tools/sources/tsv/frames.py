"""Turn one TSV row into a record."""

import binascii
import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from data_tools.errors import BadSample, UserError, placed
from data_tools.media import pictures
from data_tools.shards.record import Encoded, Record
from data_tools.sources.table.rows import quoted_cells
from data_tools.sources.tsv.rows import MAX_ID_BYTES, read_line, separator_of
from data_tools.storage.location import stamp_of
from data_tools.util.files import parse_json

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF")
_DIALECT_ROWS = 16


@dataclass(frozen=True)
class FrameFile:
    """A TSV of frames. Its `stamp`, a size and time, makes a changed file give different tickets."""

    path: Path
    has_metadata: bool
    stamp: tuple[int, int]

    @classmethod
    def detect(cls, path: Path) -> "FrameFile":
        """Find out whether column 2 is metadata. The first rows vote, so one bad frame cannot decide."""
        with path.open("rb") as file:
            lines = islice(iter(lambda: read_line(file, path), b""), _DIALECT_ROWS)
            votes = [_is_image(row[1]) for row in map(_columns, lines) if len(row) > 2]
        return cls(path, not votes or 2 * sum(votes) < len(votes), stamp_of(path))


class Ticket(NamedTuple):
    """Where one row lies in its file, and the fields and captions that were joined to it."""

    file: FrameFile
    offset: int
    size: int
    id: str
    # JSON of the record's other fields.
    fields: list[str]
    # JSON of each annotation, and how many samples use it.
    annotations: list[tuple[str, int]]


def load_record(ticket: Ticket) -> Record:
    """Read one row, and decode its base64 frames into a record."""
    with ticket.file.path.open("rb") as file:
        file.seek(ticket.offset)
        line = file.read(ticket.size).strip(b"\r\n")
    if b"\n" in line.rstrip():
        raise UserError("the line index skips the next row; delete the stale index and pack again")
    columns = _columns(line)
    if len(columns) < 2:
        raise BadSample("expected an id and base64 frames, separated by tabs")
    if not ticket.id or len(columns[0]) > MAX_ID_BYTES:
        raise BadSample(f"the id must have 1 to {MAX_ID_BYTES} bytes")

    fields: dict[str, Any] = {"id": ticket.id}
    first_frame = 1
    if len(columns) > 2 and ticket.file.has_metadata and not _is_image(columns[1]):
        fields["metadata"] = _metadata(columns[1])
        first_frame = 2
    for extra in ticket.fields:
        fields.update(json.loads(extra))
    return Record(
        fields,
        [_frame(columns[index], f"column {index + 1}") for index in range(first_frame, len(columns))],
        [json.loads(annotation) for annotation, _ in ticket.annotations],
        [position for position, (_, uses) in enumerate(ticket.annotations) for _ in range(uses)],
    )


def _columns(line: bytes) -> list[bytes]:
    """Split a row at its tabs, or as CSV if a spreadsheet saved it with another separator."""
    separator = separator_of(line)
    if separator == b"\t":
        return line.rstrip().split(separator)
    cells = quoted_cells(line.rstrip().rstrip(separator).decode("latin-1"), separator.decode())
    return [cell.encode("latin-1") for cell in cells]


def _is_image(column: bytes) -> bool:
    """Tell whether a column starts as a base64 image does."""
    try:
        return binascii.a2b_base64(column.lstrip(b'" ')[:8]).startswith(_SIGNATURES)
    except binascii.Error:
        return False


def _frame(column: bytes, place: str) -> Encoded:
    """Decode one base64 column, and check that it is an image."""
    with placed(place):
        try:
            return pictures.checked(binascii.a2b_base64(column.strip(b'" '), strict_mode=True))
        except binascii.Error as error:
            raise BadSample(f"invalid base64 ({error})") from None


def _metadata(column: bytes) -> Any:
    """Read the metadata column as JSON, or as plain text if it is not JSON."""
    text = column.decode(errors="replace")
    try:
        return parse_json(text, "metadata")
    except UserError:
        return text
