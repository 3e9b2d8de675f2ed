"""`ds-train cache`: run a task's frozen part over a dataset once, and store the results as a dataset."""

import json
import logging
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
from data_tools.packing.shard import ShardWriter
from data_tools.packing.skips import Budget
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from data_tools.storage.location import Location
from data_tools.storage.overlap import check_apart
from ds_train.config import Recipe
from ds_train.data.loader import Job, load
from ds_train.data.mixture import CACHE_OF, Pick
from ds_train.distributed import signals
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.team import Interrupted, RankTeam
from ds_train.modeling.assets import write_assets
from ds_train.task import UNUSABLE, Cacher, Context, Engine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheOptions:
    crops: int
    shard_samples: int
    overwrite: bool


def write_cache(
    kind: type[Engine[Any]],
    recipe: Recipe,
    source: Dataset,
    out: Location,
    options: CacheOptions,
    ranks: Ranks,
) -> bool:
    """Returns False if the job was asked to stop before it was done."""
    ranks.on_rank_zero(lambda: check_apart(out, source.locations()))
    ranks.on_rank_zero(source.check_shards)
    with ExitStack() as stack:
        output = ranks.on_rank_zero(lambda: stack.enter_context(open_output(out, options.overwrite)))
        assets = stack.enter_context(output.scratch(f"assets-{ranks.rank}")) / "assets"
        shutil.rmtree(assets, ignore_errors=True)  # A killed try may have had another recipe.
        assets.mkdir(parents=True)
        write_assets(kind, recipe, [source], assets)
        cacher = kind(recipe, assets).cacher(source, options.crops)
        cache = _Cache(cacher, recipe, source, output, options.shard_samples, ranks)
        shards = range(-(-len(source) // options.shard_samples))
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
class _Cache:
    """Row for row like its source. A sample that cannot be used keeps its row, with the cause."""

    cacher: Cacher
    recipe: Recipe
    source: Dataset
    output: Output
    shard_samples: int
    ranks: Ranks

    @property
    def group(self) -> str:
        return next(iter(self.source.groups))

    @property
    def attributes(self) -> dict[str, Any]:
        return {**self.cacher.attributes, CACHE_OF: [self.source.manifest.fingerprint, self.group]}

    def shard(self, number: int) -> Contents:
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
        size, context = self.recipe.train.micro_batch, Context(False, self.group)
        picks = [Pick(0, row) for row in rows]
        jobs = [Job(picks[at : at + size], context, 0, 0) for at in range(0, len(rows), size)]
        for batch in load(self.cacher, [self.source], jobs, self.recipe.data.workers, self.ranks):
            made = dict(zip(batch.rows, self.cacher.records(batch.on(self.ranks.device)), strict=False))
            for bad in batch.bad_samples:
                cause = f"{Path(bad['shard']).name}, key {bad['key']} of the cached dataset: {bad['error']}"
                made[bad["row"]] = Record({"id": bad["key"], UNUSABLE: cause}, [])
            yield from (made[pick.row] for pick in batch.job.picks)

    def publish(self, shards: Iterable[Contents]) -> None:
        assembly, unusable = Assembly(self.output, Budget(0)), 0
        for contents in shards:
            assembly.add(contents)
            if (unusable := unusable + contents.fields[UNUSABLE]) > self.recipe.data.max_bad_samples:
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
