"""What one shard holds, in a form that can be kept as a receipt for it."""

import io
import json
import zipfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import numpy as np

from data_tools.shards import index
from data_tools.storage.checksums import StoredFile


@dataclass
class Contents:
    file: StoredFile
    records: int
    fields: Counter[str]
    names: list[str]
    # Why each record that was meant for this shard is not in it.
    bad: list[str]
    members: np.ndarray
    rows: dict[str, np.ndarray]

    def receipt(self, job: str) -> bytes:
        """`job` identifies all that the shard was made from."""
        facts = [job, asdict(self.file), self.records, self.fields, self.names, self.bad]
        saved = io.BytesIO()
        np.savez(
            saved, allow_pickle=False, facts=json.dumps(facts).encode(), members=self.members, **self.rows
        )
        return saved.getvalue()

    @classmethod
    def from_receipt(cls, receipt: bytes, job: str) -> "Contents | None":
        """None if the receipt is torn, or is for another job."""
        try:
            tables = dict(np.load(io.BytesIO(receipt)))
            done, file, records, fields, names, bad = json.loads(tables.pop("facts").item())
            contents = cls(
                StoredFile(**file), records, Counter(fields), names, bad, tables.pop("members"), tables
            )
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        return contents if done == job else None


class ContentsBuilder:
    def __init__(self) -> None:
        self.bad: list[str] = []
        self._records = 0
        self._fields: Counter[str] = Counter()
        self._names: dict[str, int] = {}
        self._members: list[tuple[int, int, int, int, int]] = []
        self._rows: dict[str, list[tuple[int, ...]]] = {}
        self._row, self._last_start = index.ROW, -1

    def add(
        self,
        group: str,
        members: Iterable[tuple[str, int, int, int]],
        samples: Iterable[tuple[int, Iterable[str]]],
        tags: tuple[int, ...] = (),
    ) -> None:
        """Each member's name, offset, size and CRC, and the annotation and fields of each sample of them."""
        first, names = len(self._members), self._names
        self._members += [(names.setdefault(name, len(names)), 0, *place) for name, *place in members]  # type: ignore[misc]
        for annotation, fields in samples:
            self._rows.setdefault(group, []).append((first, len(self._members) - first, annotation, *tags))
            self._fields.update(fields)
        start = self._members[first][2]  # The windows of one record all start at its fields.
        self._records += start != self._last_start
        self._row, self._last_start = index.TAGGED_ROW if tags else index.ROW, start

    def finish(self, file: StoredFile) -> Contents:
        rows = {group: np.array(rows, self._row) for group, rows in self._rows.items()}
        members = np.array(self._members, index.MEMBER)
        return Contents(file, self._records, self._fields, list(self._names), self.bad, members, rows)
