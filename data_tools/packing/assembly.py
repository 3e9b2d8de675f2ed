"""Collect the contents of finished shards into a dataset's index and manifest."""

import logging
from collections import Counter

from data_tools.errors import UserError
from data_tools.packing.contents import Contents
from data_tools.packing.output import Output
from data_tools.packing.replacing import SKIPPED
from data_tools.packing.skips import Budget, SkipLog
from data_tools.shards.index import IndexWriter
from data_tools.shards.manifest import ROWS_WITHOUT_KEYS, Manifest
from data_tools.shards.record import BAD_ROW, Skip

log = logging.getLogger(__name__)


class Assembly:
    """A dataset's index and manifest, built one shard at a time."""

    def __init__(self, output: Output, budget: Budget) -> None:
        self.output = output
        self.skipped = SkipLog(budget)
        self.manifest = Manifest(borrows_shards=output.borrows_shards)
        self._index = IndexWriter()
        self._fields: Counter[str] = Counter()

    def add(self, shard: Contents) -> None:
        """Append a shard's samples, and charge its bad rows to the budget. An empty shard is left out."""
        for detail in shard.bad:
            self.skipped.add(Skip(BAD_ROW, detail))
        if shard.records:
            self._index.add(len(self.manifest.shards), shard.names, shard.members, shard.rows)
            self.manifest.shards.append(shard.file)
            self.manifest.records += shard.records
            self._fields += shard.fields

    def finish(self) -> Manifest:
        """Write the index and the list of skipped rows, and return the manifest, ready to publish."""
        manifest = self.manifest
        if not manifest.records:
            causes = "; ".join(self.skipped.examples.values()) or "the source has no samples for it"
            raise UserError(f"{self.output.folder}: nothing to pack: {causes}")
        manifest.groups = self._index.groups
        manifest.samples = sum(self._index.groups.values())
        manifest.fields = dict(sorted(self._fields.items()))
        manifest.skipped = dict(self.skipped.counts)
        manifest.members = list(self._index.names)
        # Attributes may have been taken over from another dataset.
        manifest.attributes = {
            key: value for key, value in manifest.attributes.items() if key != ROWS_WITHOUT_KEYS
        }
        without_keys = self._index.checksum_without_keys()
        if without_keys:
            manifest.attributes[ROWS_WITHOUT_KEYS] = without_keys
        manifest.index = self._index.finish(self.output.create)
        if manifest.skipped:
            with self.output.create(SKIPPED) as file:
                self.skipped.save(file)
        for cause, count in manifest.skipped.items():
            log.warning("left out %s (%s), such as %s", f"{count:,}", cause, self.skipped.examples[cause])
        return manifest
