"""Find out why a member fails its checksum: one corrupt sample, or a shard that is not this dataset's."""

import time

import numpy as np

from data_tools.errors import UserError
from data_tools.shards.index_reader import AnyTable
from data_tools.shards.pending import Current
from data_tools.shards.shard_files import ShardFiles
from data_tools.storage.spans import spans_of

# Nearby members of the same name are tried until one matches. Fewer than _MIN_TRIES failures prove nothing.
_NEARBY_MEMBERS = 2048
_MIN_TRIES = 4
_MAX_TRIES = 64
_MANIFEST_SECONDS = 5.0


class MismatchDiagnosis:
    """Tells a corrupt sample, which may be skipped, from a changed dataset, which must stop a run."""

    def __init__(self, opened: Current, members: AnyTable, files: ShardFiles) -> None:
        self._opened = opened
        self._members = members
        self._files = files
        self._manifest_read_at = -np.inf

    def check(self, position: int) -> None:
        """Raise UserError unless the member at this position of the index is merely corrupt."""
        shard = int(self._members.take(position, 1)["shard"][0])
        self._files.check_unchanged(shard)
        self._check_manifest()
        alike = self._comparable_members(position)
        if len(alike) >= _MIN_TRIES and not any(map(self._matches_checksum, alike.tolist())):
            raise UserError(
                f"{self._files.path(shard)}: none of {len(alike)} samples matches the index's checksums, so "
                "this shard is another dataset's, or corrupt throughout; copy or make the dataset again"
            )

    def _check_manifest(self) -> None:
        """Raise UserError if the dataset has been replaced. This looks at most every few seconds."""
        if time.monotonic() - self._manifest_read_at < _MANIFEST_SECONDS:
            return
        if Current.read(self._opened.folder).manifest.fingerprint != self._opened.manifest.fingerprint:
            raise UserError(f"{self._opened.folder}: this dataset was replaced while in use")
        self._manifest_read_at = time.monotonic()

    def _comparable_members(self, position: int) -> np.ndarray:
        """Choose members with the failed one's name, from its shard or, if that has few, from nearby."""
        (failed,) = self._members.take(position, 1)
        nearby = self._members.take(max(0, position - _NEARBY_MEMBERS), 2 * _NEARBY_MEMBERS)
        alike = np.unique(nearby[nearby["name"] == failed["name"]])
        in_shard = alike[alike["shard"] == failed["shard"]]
        chosen = in_shard if len(in_shard) >= _MIN_TRIES else alike
        # Choose at random, because damage may come at regular intervals.
        return np.random.default_rng(position).permutation(chosen)[:_MAX_TRIES]

    def _matches_checksum(self, member: tuple[int, int, int, int, int]) -> bool:
        """Read an entry of the member table from its shard, and return whether it is intact."""
        (span,) = spans_of([member[1:]])
        if self._files.is_remote:
            return span.matches_checksums(self._files.fetch([span])[0])
        return span.matches_checksums(self._files.read(span.shard, span.start, span.size))
