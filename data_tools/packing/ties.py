"""Merge the teams of records that share a picture or a video, so that a split cannot part them.

A *team* is the number that the plan gives all records of one group. Like the plan, this works on disk.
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
    """Works on a plan's table of `entries`. The table `merged` lists the teams that took in others."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._query = database.execute
        self._query("CREATE TABLE ties (one, other)")
        self._query("CREATE TABLE merged (team PRIMARY KEY)")

    def tie(self, one: int, other: int) -> None:
        if one != other:
            self._query("INSERT INTO ties VALUES (?, ?)", (one, other))

    def tie_shared_pictures(self, source: Source[Any], workers: int) -> None:
        """Pictures are compared by content, so copies under other names count as shared."""
        self._query("CREATE TABLE pictures (picture, team)")
        (total,) = self._query("SELECT count(*) FROM entries").fetchone()
        entries = self._query("SELECT team, ticket FROM entries")
        jobs = iter(lambda: entries.fetchmany(_RECORDS_PER_JOB), [])
        work = partial(_pictures_of, source.identify or partial(_hash_loaded, source.load))
        results = ordered_map(work, jobs, min(workers, total // _RECORDS_PER_JOB))
        with progress.progress("Comparing pictures", total), closing(results):
            for found in results:
                self._database.executemany("INSERT INTO pictures VALUES (?, ?)", found)
        self._query(
            "INSERT INTO ties SELECT DISTINCT team, least FROM "
            "(SELECT team, min(team) OVER (PARTITION BY picture) AS least FROM pictures) WHERE team != least"
        )

    def merge_teams(self) -> None:
        """Give all teams that are tied, directly or through others, the least of their numbers.

        In each round every team joins the least one that it is tied to, so even a long chain takes few.
        """
        self._query("CREATE TABLE joins (team PRIMARY KEY, least) WITHOUT ROWID")
        while self._query("SELECT 1 FROM ties LIMIT 1").fetchall():
            self._query("INSERT INTO joins SELECT max(one, other), min(min(one, other)) FROM ties GROUP BY 1")
            while self._follow_joins("joins", "least"):
                pass
            for table, column in (("entries", "team"), ("ties", "one"), ("ties", "other")):
                self._follow_joins(table, column)
            self._query("INSERT OR IGNORE INTO merged SELECT least FROM joins")
            self._query("DELETE FROM ties WHERE one = other")
            self._query("DELETE FROM joins")

    def _follow_joins(self, table: str, column: str) -> int:
        """Replace each team in a column by the one that it joins. Returns how many were replaced."""
        joined = f"SELECT next.least FROM joins AS next WHERE next.team = {table}.{column}"
        return self._query(f"UPDATE {table} SET {column} = ({joined}) WHERE EXISTS ({joined})").rowcount


def _pictures_of(identify: _Identify, entries: list[tuple[int, bytes]]) -> list[tuple[bytes, int]]:
    found: set[tuple[bytes, int]] = set()
    for team, ticket in entries:
        # Packing meets the same fault, and reports it with its row.
        with suppress(UserError, FileNotFoundError, PermissionError):
            found.update((picture, team) for picture in identify(pickle.loads(ticket)))
        tick()
    return list(found)


def _hash_loaded(load: Callable[[Any], Record], ticket: Any) -> list[bytes]:
    record = load(ticket)
    media = [*record.frames, *record.photos, *([record.video] if record.video else [])]
    return [xxhash.xxh3_128_digest(payload) for _, payload in media]
