"""Remember which samples could not be used, in little room."""

import base64
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

# At most about 4 MB in a checkpoint's header, and 70 MB in memory.
MAX_REMEMBERED = 1_000_000
_ROW = "<i8"


class BadSamples:
    """The rows of each dataset that failed to decode. A dataset is known by its fingerprint.

    Once `MAX_REMEMBERED` are known, a further one is counted whenever it is met.
    """

    def __init__(self) -> None:
        self._rows: dict[str, set[int]] = {}
        self._counts: dict[str, int] = {}

    @classmethod
    def from_json(cls, saved: Mapping[str, Mapping[str, int | str]] | Sequence[str]) -> "BadSamples":
        """Read what `to_json` gave, or the first release's list of "<fingerprint>:<row>"."""
        samples = cls()
        if not isinstance(saved, Mapping):
            for name in saved:
                dataset, _, row = name.partition(":")
                samples.add(dataset, int(row))
            return samples
        for dataset, entry in saved.items():
            samples._counts[dataset] = int(entry["count"])
            samples._rows[dataset] = _unpack(str(entry["rows"]))
        return samples

    def to_json(self) -> dict[str, dict[str, int | str]]:
        """Return each dataset's count and its compressed rows, for a checkpoint's header."""
        return {
            dataset: {"count": self._counts[dataset], "rows": _pack(rows)}
            for dataset, rows in self._rows.items()
        }

    def add(self, dataset: str, row: int) -> None:
        """Count a row as bad, unless it is known to be."""
        if self.has(dataset, row):
            return
        rows = self._rows.setdefault(dataset, set())
        if len(self) < MAX_REMEMBERED:
            rows.add(row)
        self._counts[dataset] = self.count(dataset) + 1

    def has(self, dataset: str, row: int) -> bool:
        """Whether a row is remembered as bad."""
        return row in self._rows.get(dataset, ())

    def count(self, dataset: str) -> int:
        """Return how many bad samples a dataset has had."""
        return self._counts.get(dataset, 0)

    def __len__(self) -> int:
        return sum(self._counts.values())


def _pack(rows: set[int]) -> str:
    """Encode rows as text, by compressing the gaps between them, which are small numbers."""
    gaps = np.diff(np.sort(np.fromiter(rows, _ROW, len(rows))), prepend=0).astype(_ROW)
    return base64.b64encode(zlib.compress(gaps.tobytes(), level=1)).decode()


def _unpack(text: str) -> set[int]:
    """Decode what `_pack` gave, up to `MAX_REMEMBERED` rows."""
    most_bytes = MAX_REMEMBERED * np.dtype(_ROW).itemsize
    gaps = zlib.decompressobj().decompress(base64.b64decode(text), most_bytes)
    return set(np.frombuffer(gaps, _ROW).cumsum().tolist())
