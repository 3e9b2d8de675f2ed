"""Turn one TSV row into a record."""

import binascii
import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from data_tools.errors import BadSample, UserError
from data_tools.files import parse_json
from data_tools.record import Record
from data_tools.sources.tsv.rows import MAX_ID_BYTES, MAX_ROW_BYTES, quoted_cells, separator_of

_SIGNATURES = {b"\xff\xd8\xff": "jpg", b"\x89PNG": "png", b"GIF8": "gif", b"RIFF": "webp"}
_DIALECT_ROWS = 16


@dataclass(frozen=True)
class FrameFile:
    path: Path
    has_metadata: bool

    @classmethod
    def detect(cls, path: Path) -> "FrameFile":
        """The first rows vote on whether column 2 is metadata, so one damaged frame cannot pass for it."""
        with path.open("rb") as file:
            lines = islice(iter(lambda: file.readline(MAX_ROW_BYTES), b""), _DIALECT_ROWS)
            votes = [_is_image(row[1]) for row in map(_columns, lines) if len(row) > 2]
        return cls(path, has_metadata=not votes or 2 * sum(votes) < len(votes))


class Ticket(NamedTuple):
    file: FrameFile
    number: int
    offset: int
    size: int
    id: str
    # The place of an earlier row with the same id, if any.
    duplicate_of: str | None
    # JSON of the record's other fields.
    fields: list[str]
    # JSON of each annotation, and how many samples use it.
    annotations: list[tuple[str, int]]


def load_record(ticket: Ticket) -> Record:
    path = ticket.file.path
    place = f"{path}, row {ticket.number + 1} (id {ticket.id[:60]!r})"
    with path.open("rb") as file:
        file.seek(ticket.offset)
        line = file.read(ticket.size).strip(b"\r\n")
    if b"\n" in line.rstrip():
        raise UserError(f"{place}: the line index skips the next row; delete the stale index and pack again")
    columns = _columns(line)
    if len(columns) < 2:
        raise BadSample(f"{place}: expected an id and base64 frames, separated by tabs")
    if not ticket.id or len(columns[0]) > MAX_ID_BYTES:
        raise BadSample(f"{place}: the id must have 1 to {MAX_ID_BYTES} bytes")
    if ticket.duplicate_of:
        raise BadSample(f"{place}: the id is already used by {ticket.duplicate_of}")

    fields: dict[str, Any] = {"id": ticket.id}
    first_frame = 1
    if len(columns) > 2 and ticket.file.has_metadata and not _is_image(columns[1]):
        fields["metadata"], first_frame = _metadata(columns[1]), 2
    for extra in ticket.fields:
        fields.update(json.loads(extra))
    return Record(
        fields,
        [_frame(columns[at], f"{place}, column {at + 1}") for at in range(first_frame, len(columns))],
        [json.loads(annotation) for annotation, _ in ticket.annotations],
        [position for position, (_, uses) in enumerate(ticket.annotations) for _ in range(uses)],
    )


def _columns(line: bytes) -> list[bytes]:
    if (separator := separator_of(line)) == b"\t":
        return line.rstrip().split(separator)
    cells = quoted_cells(line.rstrip().rstrip(separator).decode("latin-1"), separator.decode())
    return [cell.encode("latin-1") for cell in cells]


def _extension(payload: bytes) -> str | None:
    return next((name for signature, name in _SIGNATURES.items() if payload.startswith(signature)), None)


def _is_image(column: bytes) -> bool:
    try:
        return _extension(binascii.a2b_base64(column.lstrip(b'" ')[:8])) is not None
    except binascii.Error:
        return False


def _frame(column: bytes, place: str) -> tuple[str, bytes]:
    try:
        payload = binascii.a2b_base64(column.strip(b'" '), strict_mode=True)
    except binascii.Error as error:
        raise BadSample(f"{place}: invalid base64 ({error})") from None
    if (extension := _extension(payload)) is None:
        raise BadSample(f"{place}: not a JPEG, PNG, GIF or WebP image")
    return extension, payload


def _metadata(column: bytes) -> Any:
    text = column.decode(errors="replace")
    try:
        return parse_json(text, "metadata")
    except UserError:
        return text
