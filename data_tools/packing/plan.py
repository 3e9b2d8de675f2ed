"""Decide each record's split and its position in that split.

Entries are sorted in SQLite, on disk, so memory does not grow with their number. Each has a `shuffle_key`, a
seeded hash of its id, and a `group_id`, which is equal for entries that must stay in one split.
"""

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
    """The `--shuffle`, `--seed`, `--val` and `--group-by` options."""

    shuffle: bool = True
    seed: int = 0
    # A share of the records below 1, or their number.
    val: float | None = None
    group_by: str | None = None

    def splits(self, source: Source[Any]) -> list[str]:
        """Return the names of the splits to write. A dataset without splits has one, named ""."""
        if self.group_by and not self.val:
            raise UserError("--group-by says what a split keeps together; add --val")
        if self.val and source.splits:
            raise UserError(
                f"the source has its own splits ({', '.join(source.splits)}); give one with --val"
            )
        if self.val:
            return [TRAIN, VAL]
        return list(source.splits) or [""]


class Item(NamedTuple):
    """An entry as the plan stores it. Its ticket is a pickle that only this command makes and reads."""

    place: bytes
    ticket: bytes
    size: int


class Plan:
    """All of a source's entries, without repeated ids, each assigned to a split.

    Attributes:
        counts: The number of records in each split.
        sizes: The estimated bytes of each split.
    """

    def __init__(
        self, source: Source[Any], resources: Resources, arrangement: Arrangement, skipped: SkipLog
    ) -> None:
        self._arrangement = arrangement
        self._usual_group_by = source.group_by
        self._skipped = skipped
        self._unshuffled_order = "rowid" if source.is_ordered else "id"
        self._database = scratch_database(
            "CREATE TABLE entries (shuffle_key, id, split, group_id, place, ticket, size)"
        )
        self._ties = Ties(self._database)
        with progress.progress("Listing"):
            self._database.executemany(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", self._rows(source.entries(resources))
            )
        self._drop_repeats()
        if arrangement.val:
            self._ties.tie_shared_pictures(source, resources.workers)
            self._ties.merge_groups()
            self._hold_out(arrangement.val)
        totals = self._database.execute(
            "SELECT split, count(*), sum(size) FROM entries GROUP BY 1"
        ).fetchall()
        self.counts = Counter({split: count for split, count, _ in totals})
        self.sizes = Counter({split: size for split, _, size in totals})

    def close(self) -> None:
        """Delete the plan's database."""
        self._database.close()

    def items(self, split: str) -> Iterator[Item]:
        """Yield a split's entries in the order in which they are stored."""
        # With a plus, SQLite sorts the rows, which is quicker than fetching each through the index.
        order = "+shuffle_key, id" if self._arrangement.shuffle else self._unshuffled_order
        query = f"SELECT place, ticket, size FROM entries WHERE split = ? ORDER BY {order}"
        return map(Item._make, self._database.execute(query, (split,)))

    def examples(self, count: int) -> list[Item]:
        """Return a few entries, chosen at random even if the dataset is not shuffled."""
        query = "SELECT place, ticket, size FROM entries ORDER BY shuffle_key LIMIT ?"
        return list(map(Item._make, self._database.execute(query, (count,))))

    def _rows(self, entries: Iterable[Entry[Any] | Skip]) -> Iterator[tuple[Any, ...]]:
        """Yield a row of the `entries` table for each entry, and log the skipped ones."""
        for entry in entries:
            progress.advance()
            if isinstance(entry, Skip):
                self._skipped.add(entry)
                continue
            group_id = self._group_id(entry)
            if group_id is None:
                cause = f"has no {self._group_by(entry)!r} to group by; its fields are {list(entry.fields)}"
                self._skipped.add(Skip(BAD_ROW, f"{entry.place}: {cause}"))
            else:
                name = raw(entry.id)
                ticket = pickle.dumps(entry.ticket)
                yield self._hash(name), name, entry.split, group_id, raw(entry.place), ticket, entry.size

    def _hash(self, name: bytes) -> int:
        """Hash a name and the seed to a signed 64-bit integer, which SQLite can sort."""
        seeded = b"%d:%s" % (self._arrangement.seed, name)
        return int.from_bytes(hashlib.blake2b(seeded, digest_size=8).digest(), signed=True)

    def _group_id(self, entry: Entry[Any]) -> int | None:
        """Number an entry's group, or return None if it lacks the field to group by.

        If its other samples have other values in that field, their groups are tied to this one.
        """
        if not self._arrangement.val:
            return 0
        field = self._group_by(entry)
        if not field:
            return self._hash_values([entry.id])
        values = values_at(entry.fields, field)
        if not values:
            return None
        group_id = self._hash_values(values)
        for other_values in filter(None, (values_at(fields, field) for fields in entry.other_fields)):
            self._ties.tie(group_id, self._hash_values(other_values))
        return group_id

    def _hash_values(self, values: list[Any]) -> int:
        return self._hash(json.dumps([str(value) for value in values]).encode())

    def _group_by(self, entry: Entry[Any]) -> str | None:
        """Return the field to group by, as this entry spells it."""
        asked = self._arrangement.group_by
        if not asked:
            return self._usual_group_by
        for spelling in (asked, asked.lower()):
            if values_at(entry.fields, spelling):
                return spelling
        return self._usual_group_by if asked.lower() in _PICTURE_WORDS else asked

    def _drop_repeats(self) -> None:
        """Remove each entry whose id came earlier in its split, as a bad row."""
        query = self._database.execute
        query("CREATE INDEX by_shuffle_key ON entries (shuffle_key)")
        query(
            "CREATE TABLE repeats AS SELECT rowid AS at, place, first_value(rowid) OVER same AS first, "
            "first_value(place) OVER same AS first_place FROM entries "
            "WHERE shuffle_key IN (SELECT shuffle_key FROM entries GROUP BY shuffle_key HAVING count(*) > 1) "
            "WINDOW same AS (PARTITION BY split, id ORDER BY rowid)"
        )
        for place, first in query("SELECT place, first_place FROM repeats WHERE at != first ORDER BY at"):
            self._skipped.add(Skip(BAD_ROW, f"{text_of(place)}: the id is already used by {text_of(first)}"))
        query("DELETE FROM entries WHERE rowid IN (SELECT at FROM repeats WHERE at != first)")

    def _hold_out(self, val: float) -> None:
        """Move whole groups to the validation split, in seeded order, while that brings it nearer to `val`.

        Shared images can merge groups to any size, so a merged group that does not fit is passed over. If no
        group fits, the smallest one is taken.
        """
        query = self._database.execute
        (total,) = query("SELECT count(*) FROM entries").fetchone()
        wanted = val * total if val < 1 else val
        query("CREATE TABLE group_sizes AS SELECT group_id, count(*) AS count FROM entries GROUP BY 1")
        query("CREATE TABLE held (group_id PRIMARY KEY)")
        held = 0
        for group_id, count, is_merged in query(
            "SELECT group_id, count, group_id IN merged FROM group_sizes ORDER BY 1"
        ):
            is_too_large = held + count / 2 > wanted
            if is_merged and (is_too_large or held + count == total):
                continue
            if held + count == total or (held and is_too_large):
                break
            held += count
            query("INSERT INTO held VALUES (?)", (group_id,))
        if not held:
            smallest = "SELECT group_id FROM group_sizes WHERE count < ? ORDER BY count, group_id LIMIT 1"
            held = query(f"INSERT INTO held {smallest}", (total,)).rowcount
        if total and not held:
            raise UserError(
                f"cannot split {total:,} records: "
                "they are all of one group, or tied together by pictures that they share"
            )
        if total and wanted >= total:
            raise UserError(f"cannot split {total:,} records: --val {val:g} leaves none to train on")
        query("UPDATE entries SET split = CASE WHEN group_id IN held THEN ? ELSE ? END", (VAL, TRAIN))
