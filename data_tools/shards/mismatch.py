"""Why a member fails its checksum: one corrupt sample, or a shard that is not this dataset's."""

import time

import numpy as np

from data_tools.errors import UserError
from data_tools.shards.index_table import Table
from data_tools.shards.pending import Current
from data_tools.shards.shard_files import ShardFiles
from data_tools.storage.spans import spans_of

# Members of the same name nearby are tried, until one is sound. Fewer than the least prove nothing.
_NEARBY_MEMBERS = 2048
_LEAST_TRIES = 4
_MOST_TRIES = 64
_MANIFEST_SECONDS = 5.0


class MismatchJudge:
    def __init__(self, opened: Current, members: Table, files: ShardFiles) -> None:
        self._opened = opened
        self._members = members
        self._files = files
        self._manifest_read_at = -np.inf

    def check(self, position: int) -> None:
        """Raise UserError unless the member at this position of the index is merely corrupt."""
        shard = int(self._members.take(position, 1)["shard"][0])
        self._files.check_unchanged(shard)
        self._check_manifest()
        alike = self._alike(position)
        if len(alike) >= _LEAST_TRIES and not any(map(self._is_sound, alike.tolist())):
            raise UserError(
                f"{self._files.path(shard)}: none of {len(alike)} samples matches the index's checksums, so "
                "this shard is another dataset's, or corrupt throughout; copy or make the dataset again"
            )

    def _check_manifest(self) -> None:
        if time.monotonic() - self._manifest_read_at < _MANIFEST_SECONDS:
            return
        if Current.read(self._opened.folder).manifest.fingerprint != self._opened.manifest.fingerprint:
            raise UserError(f"{self._opened.folder}: this dataset was replaced while in use")
        self._manifest_read_at = time.monotonic()

    def _alike(self, position: int) -> np.ndarray:
        """Members with the failed one's name: from its shard, or if that has few, from its neighbours too."""
        (failed,) = self._members.take(position, 1)
        nearby = self._members.take(max(0, position - _NEARBY_MEMBERS), 2 * _NEARBY_MEMBERS)
        alike = np.unique(nearby[nearby["name"] == failed["name"]])
        in_shard = alike[alike["shard"] == failed["shard"]]
        chosen = in_shard if len(in_shard) >= _LEAST_TRIES else alike
        # At random, as damage may come at even steps.
        return np.random.default_rng(position).permutation(chosen)[:_MOST_TRIES]

    def _is_sound(self, member: tuple[int, int, int, int, int]) -> bool:
        (span,) = spans_of([member[1:]])
        if self._files.is_remote:
            return span.is_sound(self._files.fetch([span])[0])
        return span.is_sound(self._files.read(span.shard, span.start, span.stop - span.start))
