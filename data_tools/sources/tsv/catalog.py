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
    return f"{file}:{row}"


class Catalog:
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
        self._db.close()

    def add_frames(self, path: Path, by_position: bool = False) -> None:
        rows.check_encoding(path)
        self.files.append(FrameFile.detect(path))
        if index := rows.find_index(path):
            try:
                self._insert_rows(rows.indexed_rows(path, index, self._workers), by_position)
            except rows.StaleIndex as error:
                log.warning("%s; ignoring this stale index and reading the TSV itself", error)
                index = None
        if not index:
            self._insert_rows(rows.scanned_rows(path, self._workers), by_position)
        if not by_position and (id_map := path.with_suffix(".id2lineidx.pkl")).is_file():
            self._rename_rows(id_map)

    def _insert_rows(self, found: Iterable[rows.Row], by_position: bool) -> None:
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
        """Caption files use the map's ids, which need not be those of column 1."""
        file, offsets = len(self.files) - 1, rows.read_id_map(id_map)
        starts = {
            offset for (offset,) in self._db.execute("SELECT offset FROM frames WHERE file = ?", (file,))
        }
        if stale := next((name for name, offset in offsets.items() if offset not in starts), None):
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
        found = self._db.execute("SELECT id FROM frames WHERE key = ?", (key,)).fetchone()
        return found[0] if found else None

    def add_annotation(self, key: str, annotation: dict[str, Any], is_sample: bool) -> None:
        self._db.execute(
            "INSERT INTO annotations SELECT ?1, coalesce(max(position) + 1, 0), ?2, ?3 "
            "FROM annotations WHERE key = ?1",
            (key, json.dumps(annotation), int(is_sample)),
        )
        if is_sample:
            self.want(key)

    def use_annotation(self, key: str, position: int) -> bool:
        """Make one more sample of an annotation. False if there is no such annotation."""
        update = "UPDATE annotations SET uses = uses + 1 WHERE key = ? AND position = ?"
        self.want(key)
        return self._db.execute(update, (key, position)).rowcount > 0

    def want(self, key: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO wanted VALUES (?)", (key,))

    def add_field(self, key: str, name: str, value: Any) -> None:
        self._db.execute("INSERT INTO fields VALUES (?, ?)", (key, json.dumps({name: value})))

    def add_reference(self, source_id: str, caption: str) -> None:
        self._db.execute("INSERT INTO refs VALUES (?, ?)", (source_id, caption))

    def skip(self, cause: str, detail: str) -> None:
        self._db.execute("INSERT INTO skips VALUES (?, ?)", (cause, detail))

    def entries(self) -> Iterator[Entry[Ticket] | Skip]:
        yield from self._skipped()
        query = self._db.execute
        chosen = "WHERE key IN wanted" if self.captions or self.listed else ""
        for file, number, offset, size, source_id, key in query(
            f"SELECT * FROM frames {chosen} ORDER BY file, offset"
        ):
            fields = [text for (text,) in query("SELECT json FROM fields WHERE key = ?", (key,))]
            if references := query("SELECT caption FROM refs WHERE id = ?", (source_id,)).fetchall():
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
        yield from (Skip(*skip) for skip in self._db.execute("SELECT * FROM skips"))
        if self.captions and not self.listed:
            for file, number, name in self._db.execute(
                "SELECT file, number, id FROM frames WHERE key NOT IN wanted"
            ):
                yield Skip("no caption", f"{self._describe(file, number)}: id {name!r} has no caption")
        for (key,) in self._db.execute("SELECT key FROM wanted WHERE key NOT IN (SELECT key FROM frames)"):
            yield Skip("no frames", f"{self.captions}: id {key!r} is in no TSV row")
