"""Join frame rows to their captions, on disk so that memory stays bounded."""

import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.shards.record import Entry, Skip, stored_size
from data_tools.sources.tsv import rows
from data_tools.sources.tsv.frames import FrameFile, Ticket
from data_tools.util.files import is_utf16
from data_tools.util.scratch import scratch_database

log = logging.getLogger(__name__)

# A key joins the tables: a row's id, or its position where files are row-aligned.
_SCHEMA = """
    CREATE TABLE frames (file, number, offset, size, id, key, PRIMARY KEY (file, offset));
    CREATE INDEX frames_by_key ON frames (key);
    CREATE TABLE annotations (key, position, json, uses, PRIMARY KEY (key, position)) WITHOUT ROWID;
    CREATE TABLE fields (key, json);
    CREATE INDEX fields_by_key ON fields (key);
    CREATE TABLE wanted (key PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE skips (cause, detail);
    CREATE TABLE refs (id, caption);
    CREATE INDEX refs_by_id ON refs (id);
"""


def position_key(file: int, row: int) -> str:
    """Return the key of a row in files that are aligned row by row."""
    return f"{file}:{row}"


class Catalog:
    """Tables of frame rows, captions and other fields. Fill them, and then call `entries` to join them."""

    def __init__(self, workers: int) -> None:
        self._db = scratch_database(_SCHEMA)
        self._workers = workers
        self.files: list[FrameFile] = []
        self.attributes: dict[str, Any] = {}
        # Where captions come from. When set, only rows with a caption are packed.
        self.captions: Path | None = None
        # Whether a list chooses the rows. Otherwise a row without a caption is reported as skipped.
        self.listed = False

    def close(self) -> None:
        """Delete the catalog's database."""
        self._db.close()

    def add_frames(self, path: Path, *, by_position: bool = False) -> None:
        """Add the rows of a TSV of frames, keyed by id or by position. A line index makes this quicker."""
        if is_utf16(path):
            raise UserError(f"{path}: saved as UTF-16; rows are read by byte offset, so save it as UTF-8")
        self.files.append(FrameFile.detect(path))
        try:
            self._insert_rows(rows.find_rows(path, self._workers), by_position=by_position)
        except rows.StaleIndex as error:
            log.warning("%s; ignoring this stale index and reading the TSV itself", error)
            self._insert_rows(rows.scanned_rows(path, self._workers), by_position=by_position)
        id_map = path.with_suffix(".id2lineidx.pkl")
        if not by_position and id_map.is_file():
            self._rename_rows(id_map)

    def _insert_rows(self, found: Iterable[rows.Row], *, by_position: bool) -> None:
        """Set the rows of the newest file, in place of any that a stale index gave."""
        file = len(self.files) - 1
        self._db.execute("DELETE FROM frames WHERE file = ?", (file,))
        self._db.executemany(
            "INSERT INTO frames VALUES (?, ?, ?, ?, ?, ?)",
            (
                (file, number, *row, position_key(file, number) if by_position else row.id)
                for number, row in enumerate(found)
            ),
        )

    def _rename_rows(self, id_map: Path) -> None:
        """Give the newest file's rows the ids in its map. Captions use those; column 1 may differ."""
        file = len(self.files) - 1
        offsets = rows.read_id_map(id_map)
        starts = {
            offset for (offset,) in self._db.execute("SELECT offset FROM frames WHERE file = ?", (file,))
        }
        stale = next((name for name, offset in offsets.items() if offset not in starts), None)
        if stale:
            query = "SELECT id FROM frames WHERE file = ?"
            if not offsets.keys() <= {name for (name,) in self._db.execute(query, (file,))}:
                raise UserError(
                    f"{id_map}: no row starts where {stale!r} points, so this map is stale, and column 1 has "
                    "other ids; make the map again, or delete it to use those of column 1"
                )
            log.warning("%s: no row starts where %r points; ignoring this stale map", id_map, stale)
            return
        self._db.executemany(
            "UPDATE frames SET id = ?1, key = ?1 WHERE file = ?3 AND offset = ?2",
            ((name, offset, file) for name, offset in offsets.items()),
        )

    def id_of(self, key: str) -> str | None:
        """Return the id of the row with this key, or None if there is no such row."""
        found = self._db.execute("SELECT id FROM frames WHERE key = ?", (key,)).fetchone()
        return found[0] if found else None

    def add_annotation(self, key: str, annotation: dict[str, Any], *, is_sample: bool) -> None:
        """Append a caption or question to a row. One that is not a sample is stored all the same."""
        self._db.execute(
            "INSERT INTO annotations SELECT ?1, coalesce(max(position) + 1, 0), ?2, ?3 "
            "FROM annotations WHERE key = ?1",
            (key, json.dumps(annotation), int(is_sample)),
        )
        if is_sample:
            self.want(key)

    def use_annotation(self, key: str, position: int) -> int:
        """Make one more sample of a row's annotation, and return how many matched: 1, or 0 if none did."""
        update = "UPDATE annotations SET uses = uses + 1 WHERE key = ? AND position = ?"
        self.want(key)
        return self._db.execute(update, (key, position)).rowcount

    def want(self, key: str) -> None:
        """Mark a row as one to pack."""
        self._db.execute("INSERT OR IGNORE INTO wanted VALUES (?)", (key,))

    def add_field(self, key: str, name: str, value: Any) -> None:
        """Add a field that all of a row's samples share."""
        self._db.execute("INSERT INTO fields VALUES (?, ?)", (key, json.dumps({name: value})))

    def add_reference(self, source_id: str, caption: str) -> None:
        """Add a reference caption, against which generated captions are scored."""
        self._db.execute("INSERT INTO refs VALUES (?, ?)", (source_id, caption))

    def skip(self, cause: str, detail: str) -> None:
        """Note something that is left out, for `entries` to report."""
        self._db.execute("INSERT INTO skips VALUES (?, ?)", (cause, detail))

    def entries(self) -> Iterator[Entry[Ticket] | Skip]:
        """Yield what is left out, and then each row to pack, in file order."""
        yield from self._skipped()
        query = self._db.execute
        chosen = "WHERE key IN wanted" if self.captions or self.listed else ""
        for file, number, offset, size, source_id, key in query(
            f"SELECT * FROM frames {chosen} ORDER BY file, offset"
        ):
            fields = [text for (text,) in query("SELECT json FROM fields WHERE key = ?", (key,))]
            references = query("SELECT caption FROM refs WHERE id = ?", (source_id,)).fetchall()
            if references:
                fields.append(json.dumps({"references": [caption for (caption,) in references]}))
            annotations = query("SELECT json, uses FROM annotations WHERE key = ? ORDER BY position", (key,))
            ticket = Ticket(self.files[file], offset, size, source_id, fields, annotations.fetchall())
            place = f"{self._describe(file, number)} (id {source_id[:60]!r})"
            yield Entry(
                key,
                place,
                ticket,
                stored_size([size * 3 // 4], fields, ticket.annotations),
                {"id": source_id},
            )

    def _describe(self, file: int, number: int) -> str:
        return f"{self.files[file].path}, row {number + 1}"

    def _skipped(self) -> Iterator[Skip]:
        """Yield the noted skips, the rows without a caption, and the captions without a row."""
        yield from (Skip(*skip) for skip in self._db.execute("SELECT * FROM skips"))
        if self.captions and not self.listed:
            for file, number, name in self._db.execute(
                "SELECT file, number, id FROM frames WHERE key NOT IN wanted"
            ):
                yield Skip("no caption", f"{self._describe(file, number)}: id {name!r} has no caption")
        for (key,) in self._db.execute("SELECT key FROM wanted WHERE key NOT IN (SELECT key FROM frames)"):
            yield Skip("no frames", f"{self.captions}: id {key!r} is in no TSV row")
