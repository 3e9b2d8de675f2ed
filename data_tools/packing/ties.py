"""Merge the groups of records that share an image or a video, so that none leaks across a split.

This finds connected components. Like the plan whose `group_id`s it rewrites, it works on disk, in SQLite.
"""

import pickle
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import xxhash

from data_tools.errors import UserError
from data_tools.shards.record import Record, Source
from data_tools.util import progress
from data_tools.util.parallel import ordered_map, tick

_RECORDS_PER_JOB = 256

_Identify = Callable[[Any], Iterable[bytes]]


class Ties:
    """Pairs of groups that must stay in one split.

    This works on a plan's `entries` table. Afterwards the table `merged` lists the groups that took in
    others.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._query = database.execute
        self._query("CREATE TABLE ties (one, other)")
        self._query("CREATE TABLE merged (group_id PRIMARY KEY)")

    def tie(self, first: int, second: int) -> None:
        """Note that two groups must stay together."""
        if first != second:
            self._query("INSERT INTO ties VALUES (?, ?)", (first, second))

    def tie_shared_pictures(self, source: Source[Any], workers: int) -> None:
        """Tie the groups that share an image. Content is compared, so copies under other names count."""
        self._query("CREATE TABLE pictures (picture, group_id)")
        (total,) = self._query("SELECT count(*) FROM entries").fetchone()
        entries = self._query("SELECT group_id, ticket FROM entries")
        jobs = iter(lambda: entries.fetchmany(_RECORDS_PER_JOB), [])
        work = partial(_fingerprints, source.identify or partial(_hash_loaded, source.load))
        results = ordered_map(work, jobs, min(workers, total // _RECORDS_PER_JOB))
        with progress.progress("Comparing pictures", total), closing(results):
            for found in results:
                self._database.executemany("INSERT INTO pictures VALUES (?, ?)", found)
        self._query(
            "INSERT INTO ties SELECT DISTINCT group_id, least FROM "
            "(SELECT group_id, min(group_id) OVER (PARTITION BY picture) AS least FROM pictures) "
            "WHERE group_id != least"
        )

    def merge_groups(self) -> None:
        """Give all groups that are tied, directly or through others, the least of their ids.

        In each round every group joins the least one that it is tied to, so even a long chain takes few
        rounds.
        """
        self._query("CREATE TABLE joins (group_id PRIMARY KEY, least) WITHOUT ROWID")
        while self._query("SELECT 1 FROM ties LIMIT 1").fetchall():
            self._query("INSERT INTO joins SELECT max(one, other), min(min(one, other)) FROM ties GROUP BY 1")
            while self._follow_joins("joins", "least"):
                pass
            for table, column in (("entries", "group_id"), ("ties", "one"), ("ties", "other")):
                self._follow_joins(table, column)
            self._query("INSERT OR IGNORE INTO merged SELECT least FROM joins")
            self._query("DELETE FROM ties WHERE one = other")
            self._query("DELETE FROM joins")

    def _follow_joins(self, table: str, column: str) -> int:
        """Replace each group in a column by the one that it joins, and return how many were replaced."""
        joined = f"SELECT next.least FROM joins AS next WHERE next.group_id = {table}.{column}"
        return self._query(f"UPDATE {table} SET {column} = ({joined}) WHERE EXISTS ({joined})").rowcount


def _fingerprints(identify: _Identify, entries: list[tuple[int, bytes]]) -> list[tuple[bytes, int]]:
    """Return the distinct (fingerprint, group id) pairs of a batch of entries."""
    found: set[tuple[bytes, int]] = set()
    for group_id, ticket in entries:
        # Packing meets the same fault, and reports it with its row.
        with suppress(UserError, FileNotFoundError, PermissionError):
            found.update((image, group_id) for image in identify(pickle.loads(ticket)))
        tick()
    return list(found)


def _hash_loaded(load: Callable[[Any], Record], ticket: Any) -> list[bytes]:
    """Fingerprint a record's media by loading it, for a source that has no quicker `identify`."""
    record = load(ticket)
    media = [*record.frames, *record.photos, *([record.video] if record.video else [])]
    return [xxhash.xxh3_128_digest(payload) for _, payload in media]
