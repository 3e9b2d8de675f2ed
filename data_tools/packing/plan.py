"""Decide each record's split and place. Entries are sorted on disk, so memory does not grow with them."""

import hashlib
import json
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from data_tools.errors import UserError
from data_tools.packing.conditions import values_at
from data_tools.packing.skips import SkipLog
from data_tools.packing.ties import Ties
from data_tools.shards.record import BAD_ROW, Entry, Resources, Skip, Source
from data_tools.util import progress
from data_tools.util.scratch import raw, scratch_database, text_of

TRAIN, VAL = "train", "val"
# Any source can be grouped by these without having such a field, since shared pictures always stay together.
_PICTURE_WORDS = ("image", "picture", "video", "media")


@dataclass(frozen=True)
class Arrangement:
    shuffle: bool = True
    seed: int = 0
    # A share of the records below 1, or their number.
    val: float | None = None
    group_by: str | None = None

    def splits(self, source: Source[Any]) -> list[str]:
        if self.group_by and not self.val:
            raise UserError("--group-by says what a split keeps together; add --val")
        if self.val and source.splits:
            raise UserError(
                f"the source has its own splits ({', '.join(source.splits)}); give one with --val"
            )
        return [TRAIN, VAL] if self.val else list(source.splits) or [""]


class Item(NamedTuple):
    """An entry as it is kept. The pickle is made and read by this command alone."""

    place: bytes
    ticket: bytes
    size: int


class Plan:
    def __init__(
        self, source: Source[Any], resources: Resources, arrangement: Arrangement, skipped: SkipLog
    ) -> None:
        self._arrangement = arrangement
        self._usual_group_by = source.group_by
        self._skipped = skipped
        # With a plus, SQLite sorts the rows, which is quicker than fetching each through the index.
        self._order = "+lot, id" if arrangement.shuffle else "rowid" if source.is_ordered else "id"
        self._database = scratch_database("CREATE TABLE entries (lot, id, split, team, place, ticket, size)")
        self._ties = Ties(self._database)
        with progress.progress("Listing"):
            self._database.executemany(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", self._rows(source.entries(resources))
            )
        self._drop_repeats()
        if arrangement.val:
            self._ties.tie_shared_pictures(source, resources.workers)
            self._ties.merge_teams()
            self._hold_out(arrangement.val)
        self.counts, self.sizes = Counter[str](), Counter[str]()
        for split, count, size in self._database.execute(
            "SELECT split, count(*), sum(size) FROM entries GROUP BY 1"
        ):
            self.counts[split], self.sizes[split] = count, size

    def close(self) -> None:
        self._database.close()

    def items(self, split: str) -> Iterator[Item]:
        query = f"SELECT place, ticket, size FROM entries WHERE split = ? ORDER BY {self._order}"
        return map(Item._make, self._database.execute(query, (split,)))

    def examples(self, count: int) -> list[Item]:
        """A random few, whatever the order."""
        rows = self._database.execute(
            "SELECT place, ticket, size FROM entries ORDER BY lot LIMIT ?", (count,)
        )
        return list(map(Item._make, rows))

    def _rows(self, entries: Iterable[Entry[Any] | Skip]) -> Iterator[tuple[Any, ...]]:
        for entry in entries:
            progress.advance()
            if isinstance(entry, Skip):
                self._skipped.add(entry)
            elif (team := self._team(entry)) is None:
                cause = f"has no {self._group_by(entry)!r} to group by; its fields are {list(entry.fields)}"
                self._skipped.add(Skip(BAD_ROW, f"{entry.place}: {cause}"))
            else:
                name, ticket = raw(entry.id), pickle.dumps(entry.ticket)
                yield self._lot(name), name, entry.split, team, raw(entry.place), ticket, entry.size

    def _lot(self, name: bytes) -> int:
        seeded = b"%d:%s" % (self._arrangement.seed, name)
        return int.from_bytes(hashlib.blake2b(seeded, digest_size=8).digest(), signed=True)

    def _team(self, entry: Entry[Any]) -> int | None:
        """Equal for entries that must stay in one split."""
        if not self._arrangement.val:
            return 0
        field = self._group_by(entry)
        values = values_at(entry.fields, field) if field else [entry.id]
        if not values:
            return None
        team = self._team_of(values)
        for fields in entry.other_fields if field else ():
            other_values = values_at(fields, field or "")
            if other_values:
                self._ties.tie(team, self._team_of(other_values))
        return team

    def _team_of(self, values: list[Any]) -> int:
        return self._lot(json.dumps([str(value) for value in values]).encode())

    def _group_by(self, entry: Entry[Any]) -> str | None:
        """The field to group by, as this entry spells it."""
        asked = self._arrangement.group_by
        if not asked:
            return self._usual_group_by
        for spelling in (asked, asked.lower()):
            if values_at(entry.fields, spelling):
                return spelling
        return self._usual_group_by if asked.lower() in _PICTURE_WORDS else asked

    def _drop_repeats(self) -> None:
        query = self._database.execute
        query("CREATE INDEX by_lot ON entries (lot)")
        query(
            "CREATE TABLE repeats AS SELECT rowid AS at, place, first_value(rowid) OVER same AS first, "
            "first_value(place) OVER same AS first_place FROM entries "
            "WHERE lot IN (SELECT lot FROM entries GROUP BY lot HAVING count(*) > 1) "
            "WINDOW same AS (PARTITION BY split, id ORDER BY rowid)"
        )
        for place, first in query("SELECT place, first_place FROM repeats WHERE at != first ORDER BY at"):
            self._skipped.add(Skip(BAD_ROW, f"{text_of(place)}: the id is already used by {text_of(first)}"))
        query("DELETE FROM entries WHERE rowid IN (SELECT at FROM repeats WHERE at != first)")

    def _hold_out(self, val: float) -> None:
        """Whole teams, in their seeded order, for as long as each brings the count nearer to `val`.

        Shared pictures can tie a team of any size, so one of those that does not fit is passed over.
        """
        query = self._database.execute
        (total,) = query("SELECT count(*) FROM entries").fetchone()
        wanted = val * total if val < 1 else val
        query("CREATE TABLE teams AS SELECT team, count(*) AS count FROM entries GROUP BY 1")
        query("CREATE TABLE held (team PRIMARY KEY)")
        held = 0
        for team, count, is_merged in query("SELECT team, count, team IN merged FROM teams ORDER BY 1"):
            is_too_large = held + count / 2 > wanted
            if is_merged and (is_too_large or held + count == total):
                continue
            if held + count == total or (held and is_too_large):
                break
            held += count
            query("INSERT INTO held VALUES (?)", (team,))
        if not held:
            smallest = "SELECT team FROM teams WHERE count < ? ORDER BY count, team LIMIT 1"
            held = query(f"INSERT INTO held {smallest}", (total,)).rowcount
        if total and (not held or wanted >= total):
            cause = (
                f"--val {val:g} leaves none to train on"
                if held
                else "they are all of one group, or tied together by pictures that they share"
            )
            raise UserError(f"cannot split {total:,} records: {cause}")
        query("UPDATE entries SET split = CASE WHEN team IN held THEN ? ELSE ? END", (VAL, TRAIN))
