"""Collect the contents of shards into an index and a manifest."""

import logging
from collections import Counter

from data_tools.errors import UserError
from data_tools.packing.contents import Contents
from data_tools.packing.output import Output
from data_tools.packing.replacing import SKIPPED
from data_tools.packing.skips import Budget, SkipLog
from data_tools.shards.index import IndexWriter
from data_tools.shards.manifest import Manifest
from data_tools.shards.record import BAD_ROW, Skip

log = logging.getLogger(__name__)


class Assembly:
    def __init__(self, output: Output, budget: Budget) -> None:
        self.output, self.skipped = output, SkipLog(budget)
        self.manifest = Manifest(borrows_shards=output.borrows_shards)
        self._index, self._fields = IndexWriter(), Counter[str]()

    def add(self, shard: Contents) -> None:
        for detail in shard.bad:
            self.skipped.add(Skip(BAD_ROW, detail))
        if shard.records:
            self._index.add(len(self.manifest.shards), shard.names, shard.members, shard.rows)
            self.manifest.shards.append(shard.file)
            self.manifest.records += shard.records
            self._fields += shard.fields

    def finish(self) -> Manifest:
        """Write all but the manifest."""
        content, examples = self.manifest, self.skipped.examples
        if not content.records:
            causes = "; ".join(examples.values()) or "the source has no samples for it"
            raise UserError(f"{self.output.folder}: nothing to pack: {causes}")
        content.groups, content.samples = self._index.groups, sum(self._index.groups.values())
        content.fields, content.skipped = dict(sorted(self._fields.items())), dict(self.skipped.counts)
        content.members, content.index = list(self._index.names), self._index.finish(self.output.create)
        if content.skipped:
            with self.output.create(SKIPPED) as file:
                self.skipped.save(file)
        for cause, count in content.skipped.items():
            log.warning("left out %s (%s), such as %s", f"{count:,}", cause, examples[cause])
        return content
