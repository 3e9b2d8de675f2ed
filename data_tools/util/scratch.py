"""Keep temporary tables on disk, so that memory does not grow with the size of a source."""

import marshal
import sqlite3
from collections.abc import Iterator
from itertools import groupby
from typing import Any


def scratch_database(schema: str) -> sqlite3.Connection:
    """Create a SQLite database under TMPDIR. Its file has no name, so even a kill leaves nothing."""
    database = sqlite3.connect("")
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {schema}")
    return database


def raw(text: str) -> bytes:
    """Encode text for SQLite, which refuses the lone surrogates that file names and web captions can hold."""
    return text.encode(errors="surrogatepass")


def text_of(data: bytes) -> str:
    """Decode text that `raw` encoded."""
    return data.decode(errors="surrogatepass")


class Groups:
    """Collects plain values in lists by key, like a `defaultdict(list)` on disk."""

    def __init__(self) -> None:
        self._database = scratch_database("CREATE TABLE items (key, value)")

    def add(self, key: str, value: Any) -> None:
        """Append a value to the list of `key`."""
        self._database.execute("INSERT INTO items VALUES (?, ?)", (raw(key), marshal.dumps(value)))

    def drain(self) -> Iterator[list[Any]]:
        """Yield each list, in the order in which the keys first came, and then close the database."""
        query = "SELECT min(rowid) OVER (PARTITION BY key) AS first, value FROM items ORDER BY first, rowid"
        for _, rows in groupby(self._database.execute(query), lambda row: row[0]):
            yield [marshal.loads(value) for _, value in rows]
        self._database.close()
