"""Run a task's frozen part over a dataset once, and store the results as a dataset, for `ds-train cache`."""

import json
import logging
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from data_tools.errors import UserError
from data_tools.packing.assembly import Assembly
from data_tools.packing.contents import Contents
from data_tools.packing.output import Output, open_output, shard_name
from data_tools.packing.shard_writer import ShardWriter
from data_tools.packing.skips import Budget
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from data_tools.storage.location import Location
from data_tools.storage.overlap import check_no_overlap
from ds_train.config import Recipe
from ds_train.data.loader import Job, load
from ds_train.data.mixture import CACHE_OF, Pick
from ds_train.distributed import signals
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.team import Interrupted, RankTeam
from ds_train.modeling.assets import write_assets
from ds_train.modeling.building import make_engine
from ds_train.task import UNUSABLE, Cacher, Context, Engine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheOptions:
    """The options of `ds-train cache`."""

    crops: int
    shard_samples: int
    overwrite: bool


def write_cache(
    engine_type: type[Engine[Any]],
    recipe: Recipe,
    source: Dataset,
    out: Location,
    options: CacheOptions,
    ranks: Ranks,
) -> bool:
    """Write a cache on all ranks, skipping the shards that an earlier try finished.

    Args:
        engine_type: The task's engine, whose `cacher` encodes the samples.
        recipe: Its recipe.
        source: The dataset to encode.
        out: The dataset to create.
        options: The command's options.
        ranks: The ranks that share the shards.

    Returns:
        Whether the cache is finished. It is not if the job was asked to stop.
    """
    ranks.on_rank_zero(lambda: check_no_overlap(out, source.locations()))
    ranks.on_rank_zero(source.check_shards)
    with ExitStack() as stack:
        output = ranks.on_rank_zero(lambda: stack.enter_context(open_output(out, options.overwrite)))
        assets = stack.enter_context(output.scratch(f"assets-{ranks.rank}")) / "assets"
        shutil.rmtree(assets, ignore_errors=True)  # A killed try may have had another recipe.
        assets.mkdir(parents=True)
        write_assets(engine_type, recipe, [source], assets)
        cacher = make_engine(engine_type, recipe, assets).cacher(source, options.crops)
        cache = _CacheWriter(cacher, recipe, source, output, options.shard_samples, ranks)
        shards = range(math.ceil(len(source) / options.shard_samples))
        try:
            RankTeam(ranks, lambda: bool(signals.received)).collect(
                "Shards", cache.shard, shards, cache.publish
            )
        except Interrupted:
            log.info("%s is unfinished; the same command goes on with it", out)
            return False
    log.info("%s: %s samples", out, f"{len(source):,}")
    return True


@dataclass
class _CacheWriter:
    """Writes a cache with the same rows as its source. An unusable sample's row holds the cause."""

    cacher: Cacher
    recipe: Recipe
    source: Dataset
    output: Output
    shard_samples: int
    ranks: Ranks

    @property
    def group(self) -> str:
        """The kind of sample that is encoded, which is the source's first."""
        return next(iter(self.source.groups))

    @property
    def attributes(self) -> dict[str, Any]:
        """What the cache's manifest records about its encoder and its source."""
        return {**self.cacher.attributes, CACHE_OF: [self.source.manifest.fingerprint, self.group]}

    def shard(self, number: int) -> Contents:
        """Write one shard, unless an earlier try did, and return what it holds."""
        rows = range(len(self.source))[number * self.shard_samples :][: self.shard_samples]

        def write() -> Contents:
            with self.output.create(shard_name(number)) as file:
                writer = ShardWriter(file)
                for row, record in zip(rows, self._records(rows), strict=True):
                    writer.add(f"{row:09d}", record)
                return writer.finish(shard_name(number))

        return self.output.once(number, json.dumps([self.attributes, rows.start, rows.stop]), write)

    @torch.no_grad()
    def _records(self, rows: range) -> Iterator[Record]:
        """Encode these rows in micro-batches, and yield a record for each, in order."""
        size = self.recipe.train.micro_batch
        context = Context(False, self.group)
        picks = [Pick(0, row) for row in rows]
        jobs = [Job(picks[start : start + size], context, 0, 0) for start in range(0, len(rows), size)]
        for batch in load(self.cacher, [self.source], jobs, self.recipe.data.workers, self.ranks):
            records = dict(zip(batch.rows, self.cacher.records(batch.on(self.ranks.device)), strict=False))
            for bad in batch.bad_samples:
                cause = f"{Path(bad['shard']).name}, key {bad['key']} of the cached dataset: {bad['error']}"
                records[bad["row"]] = Record({"id": bad["key"], UNUSABLE: cause}, [])
            yield from (records[pick.row] for pick in batch.job.picks)

    def publish(self, shards: Iterable[Contents]) -> None:
        """Write the index and manifest for all shards, unless too many samples were unusable."""
        assembly = Assembly(self.output, Budget(0))
        unusable = 0
        for contents in shards:
            assembly.add(contents)
            unusable += contents.fields[UNUSABLE]
            if unusable > self.recipe.data.max_bad_samples:
                raise UserError(
                    f"{self.source.path}: {unusable:,} samples could not be used, more than "
                    "data.max_bad_samples allows; `ds-shard verify --decode` names damaged ones"
                )
        if unusable:
            log.warning(
                "%s: %d samples could not be used; training will name them", self.source.path, unusable
            )
        assembly.manifest.attributes = self.attributes
        self.output.publish(assembly.finish())
