"""How well a job uses its hardware: FLOP utilisation, memory, waiting for data, and the slowest rank."""

import logging
import statistics
import timeit
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from data_tools.errors import first_line
from ds_train.config import Recipe
from ds_train.data.loader import MicroBatch
from ds_train.distributed import launch
from ds_train.distributed.debugger import ignoring_breakpoints
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.precision import DTYPES
from ds_train.task import Engine
from ds_train.tracking.data_sheets import data_sheet_flops
from ds_train.tracking.dry_run import dry_run, meta_model
from ds_train.tracking.meter import Reading
from ds_train.tracking.progress import Speed

log = logging.getLogger(__name__)

# The loader is the bottleneck once ranks wait for this share of so many steps and seconds.
_STARVED_SHARE = 0.3
_STARVED_STEPS = 20
_STARVED_SECONDS = 2.0


class Efficiency:
    """Turns the ranks' timings into logged figures, and warns once if the loader is the bottleneck.

    Args:
        new_engine: Makes an engine for dry runs, which then cannot disturb the one that trains.
    """

    def __init__(self, recipe: Recipe, new_engine: Callable[[], Engine[Any]], ranks: Ranks) -> None:
        self._recipe = recipe
        self._new_engine = new_engine
        self._ranks = ranks
        self._flops_by_kind: dict[str, int] = {}
        self._recent_flops: deque[int] = deque(maxlen=Speed.STEPS)
        self._waited = self._elapsed = 0.0
        self._steps = 0
        self._has_warned = False

    def step(self, micro_batch: MicroBatch, readings: Sequence[Reading], speed: Speed) -> dict[str, float]:
        """Return the figures for this step's row of metrics. `readings` has every rank's."""
        kind = micro_batch.job.context.group
        if kind not in self._flops_by_kind:
            with speed.paused():
                self._flops_by_kind[kind] = self._count_flops(micro_batch)
        self._recent_flops.append(self._flops_by_kind[kind] * self._recipe.train.micro_batches)
        busy = [reading.data_wait + reading.forward for reading in readings]
        row = {
            "data_wait_seconds": max(reading.data_wait for reading in readings),
            "peak_memory_gb": max(reading.peak_bytes for reading in readings) / 1e9,
            "slowest_rank": int(readings[busy.index(max(busy))].rank),
            "slowest_rank_lag_seconds": max(busy) - statistics.median_low(busy),
        }
        if all(self._recent_flops):
            rate = statistics.fmean(self._recent_flops) / speed.seconds_per_step / self._ranks.world
            with speed.paused():
                row |= {"tflops_per_rank": rate / 1e12, "flop_utilization": rate / self._peak_flops}
        self._watch_loader(row["data_wait_seconds"], speed.last_seconds)
        return row

    def _count_flops(self, micro_batch: MicroBatch) -> int:
        """Return the FLOPs of one micro-batch, from a dry run, or 0 if the task cannot do one."""
        try:
            with ignoring_breakpoints():
                engine = self._new_engine()
                return dry_run(engine, meta_model(engine), micro_batch.batch).flops
        except Exception as error:  # A task need not run on the meta device to train.
            log.info(
                "FLOPs are not logged, because this task does not run on the meta device: %s",
                first_line(error),
            )
            return 0

    @cached_property
    def _peak_flops(self) -> float:
        """The device's FLOPs per second: `log.peak_tflops`, its data sheet's, or a measured product's."""
        recipe = self._recipe
        if recipe.log.peak_tflops:
            return recipe.log.peak_tflops * 1e12
        device = self._ranks.device
        if device.type == "cuda":
            name = torch.cuda.get_device_name(device)
            known = data_sheet_flops(name, recipe.precision, allows_tf32=recipe.run.allows_tf32)
            if known:
                return known
        side = 4096 if device.type == "cuda" else 512
        square = torch.ones(side, side, dtype=DTYPES[self._recipe.precision], device=device)
        seconds = timeit.repeat(lambda: (square @ square)[0, 0].item(), number=1, repeat=5)
        return 2 * side**3 / min(seconds)

    def _watch_loader(self, waited: float, elapsed: float) -> None:
        """Add up a step's seconds, and warn if too many of the recent ones went on waiting for data."""
        self._steps += 1
        if self._has_warned or self._steps == 1:  # The first step starts the workers.
            return
        self._waited += waited
        self._elapsed += elapsed
        if self._steps % _STARVED_STEPS or self._elapsed < _STARVED_SECONDS:
            return
        share = self._waited / self._elapsed
        self._waited = self._elapsed = 0.0
        if share > _STARVED_SHARE:
            self._has_warned = True
            log.warning(
                "the loader is the bottleneck: ranks wait for data %.0f%% of the time. %s",
                100 * min(share, 1),
                _loader_remedy(self._recipe),
            )


def _loader_remedy(recipe: Recipe) -> str:
    """Say how to make the loader faster, given this recipe and this machine."""
    workers = recipe.data.workers
    cores = int(launch.cores_per_rank())
    remedy = (
        f"Raise data.workers from {workers}, to at most {cores}"
        if workers < cores
        else f"Give the job more cores than {max(cores, 1)} per rank, and raise data.workers from {workers}"
    )
    if any(isinstance(entry.path, str) for entry in recipe.data.train.values()):
        remedy += "; raise data.remote.requests, or set data.remote.cache"
    return f"{remedy}; or pack smaller pictures with `ds-shard pack --resize`"
