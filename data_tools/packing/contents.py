"""Describe what one shard holds. The description is saved as a receipt, so a rerun can keep the shard."""

import io
import json
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from data_tools.shards import index
from data_tools.shards.index_reader import ShardIndex
from data_tools.storage.checksums import StoredFile


@dataclass
class Contents:
    """One shard's part of the index.

    Attributes:
        file: The tar's name, size and checksum.
        records: How many records the tar holds.
        fields: How many samples have each field.
        names: The member names that `members` refers to by number.
        bad: Why each record that was meant for this shard is not in it.
        members: Where each member lies, with dtype `index.MEMBER`.
        rows: The index rows of each group of samples.
    """

    file: StoredFile
    records: int
    fields: Counter[str]
    names: list[str]
    bad: list[str]
    members: np.ndarray
    rows: dict[str, np.ndarray]

    def receipt(self, job: str) -> bytes:
        """Serialize these contents, with `job`, which identifies all that the shard was made from."""
        facts = [job, asdict(self.file), self.records, self.fields, self.names, self.bad]
        saved = io.BytesIO()
        np.savez(
            saved, allow_pickle=False, facts=json.dumps(facts).encode(), members=self.members, **self.rows
        )
        return saved.getvalue()

    @classmethod
    def from_receipt(cls, receipt: bytes, job: str) -> "Contents | None":
        """Read a receipt, or return None if it is half written or belongs to another job."""
        try:
            tables = dict(np.load(io.BytesIO(receipt)))
            saved_job, file, records, fields, names, bad = json.loads(tables.pop("facts").item())
            contents = cls(
                StoredFile(**file), records, Counter(fields), names, bad, tables.pop("members"), tables
            )
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        return contents if saved_job == job else None


class ContentsBuilder:
    """Collect a shard's `Contents`, one record at a time."""

    def __init__(self) -> None:
        self.bad: list[str] = []
        self._records = 0
        self._fields: Counter[str] = Counter()
        self._names: dict[str, int] = {}
        self._members: list[tuple[int, int, int, int, int]] = []
        self._rows: dict[str, list[tuple[int, ...]]] = {}
        self._row_dtype = index.ROW
        self._last_start = -1

    def add(
        self,
        group: str,
        members: Iterable[tuple[str, int, int, int]],
        samples: Iterable[tuple[int, Iterable[str]]],
        tags: tuple[int, ...] = (),
    ) -> None:
        """Add samples that all read the same members.

        Args:
            group: The samples' group, such as `stills` or `clips`.
            members: Each member's name, offset, size and CRC.
            samples: Each sample's annotation number and field names.
            tags: Numbers to store in each sample's index row, such as its item and sensor.
        """
        first = len(self._members)
        for name, offset, size, crc in members:
            self._members.append((self._names.setdefault(name, len(self._names)), 0, offset, size, crc))
        for annotation, fields in samples:
            self._rows.setdefault(group, []).append((first, len(self._members) - first, annotation, *tags))
            self._fields.update(fields)
        start = self._members[first][2]  # The windows of one record all start at its fields.
        if start != self._last_start:
            self._records += 1
        self._last_start = start
        self._row_dtype = index.TAGGED_ROW if tags else index.ROW

    def finish(self, file: StoredFile) -> Contents:
        """Return what was added, as the contents of `file`."""
        rows = {group: np.array(rows, self._row_dtype) for group, rows in self._rows.items()}
        members = np.array(self._members, index.MEMBER)
        return Contents(file, self._records, self._fields, list(self._names), self.bad, members, rows)


def contents_of_rows(
    shard: ShardIndex,
    is_kept: np.ndarray,
    names: Sequence[str],
    groups: Mapping[str, range],
    file: StoredFile,
    fields: Counter[str],
) -> Contents:
    """Return the contents of a shard with only some of its samples, as `ContentsBuilder` would give them.

    Args:
        shard: The shard's part of an index.
        is_kept: Whether to keep each of its rows.
        names: The member names that this index refers to by number.
        groups: The range of rows of each of its groups.
        file: The tar's name, size and checksum.
        fields: How many of the kept samples have each field.
    """
    rows = shard.rows.compress(is_kept)
    numbers = shard.row_numbers[is_kept]
    # Rows with the same first member share a run of members, which is copied once.
    old_firsts, leaders, run_of_row = np.unique(rows["first"], return_index=True, return_inverse=True)
    counts = rows["count"][leaders].astype(np.int64)
    firsts = np.cumsum(counts) - counts
    members = shard.members.take(
        np.repeat(old_firsts.astype(np.int64) - firsts, counts) + np.arange(counts.sum())
    )
    rows["first"] = firsts[run_of_row]

    used_names = list(dict.fromkeys(members["name"].tolist()))
    new_numbers = np.zeros(len(names), np.uint32)
    new_numbers[used_names] = range(len(used_names))
    members["name"] = new_numbers[members["name"]]

    by_group = {
        group: rows.compress((numbers >= span.start) & (numbers < span.stop))
        for group, span in groups.items()
    }
    starts = members["offset"][firsts].astype(np.int64)  # The windows of one record all start at its fields.
    return Contents(
        file,
        records=int(np.count_nonzero(np.diff(starts, prepend=-1))),
        fields=fields,
        names=[names[number] for number in used_names],
        bad=[],
        members=members,
        rows={group: kept for group, kept in by_group.items() if len(kept)},
    )
