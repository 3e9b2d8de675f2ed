"""Decode micro-batches in worker processes. What a micro-batch holds never depends on who loads it."""

import copy
import math
import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset
from data_tools.shards.fetching import Fetched, fetch_ahead
from data_tools.shards.shard_files import ShardFiles, allow_more_open_files
from data_tools.storage import waiting
from data_tools.storage.spans import Span
from ds_train.data import forking
from ds_train.data.batch_buffers import BatchBuffers, Posted
from ds_train.data.classes import sample_of
from ds_train.data.mixture import Mixture, Pick
from ds_train.data.nested import map_tensors
from ds_train.distributed import signals
from ds_train.distributed.ranks import Ranks
from ds_train.task import Batch, Batcher, Context
from ds_train.util.global_generators import preserving_globals, seed_globals
from ds_train.util.seeds import derive_seed

_STAND_IN_TRIES = 256
_POLL_SECONDS = 2.0


@dataclass(frozen=True)
class Job:
    """The instructions for loading one micro-batch: which samples, and with which seeds."""

    picks: list[Pick]
    context: Context
    # With a row, seeds that sample's augmentation and masking.
    sample_seed: int
    # Seeds the micro-batch's own choices and its dropout.
    seed: int
    # A copy of another rank's job, run only to keep in step.
    is_filler: bool = False

    def rng(self, pick: Pick) -> np.random.Generator:
        """Return the generator for one sample's augmentation and masking."""
        return np.random.default_rng(self.seed_of(pick))

    def seed_of(self, pick: Pick) -> int:
        """Return the seed of one sample's random draws, which differs for each repeat of its dataset."""
        return derive_seed(self.sample_seed + pick.part, pick.row)


# A job, and what has been fetched for each of its samples.
Supplied = tuple[Job, Sequence[Fetched | None]]


@dataclass
class MicroBatch:
    """A loaded micro-batch: the task's collated batch, and what the step needs to know about it."""

    job: Job
    batch: Batch
    counts: dict[str, float]
    # The rows that count: none in a filler, and none that failed to decode.
    rows: list[int]
    # Each has its `dataset`'s fingerprint, that one's size (`of`), its `shard`, `key`, `row` and `error`.
    bad_samples: list[dict[str, Any]]

    @property
    def weight(self) -> float:
        """The factor on this micro-batch's loss: 0 if none of its samples counts, and otherwise 1."""
        return 1.0 if self.rows else 0.0

    def on(self, device: torch.device) -> Batch:
        """Return a copy of the batch on the device."""
        return moved(self.batch, device)

    def pin_memory(self) -> "MicroBatch":
        """Return a copy in pinned memory. DataLoader's pinning thread calls this."""
        return replace(self, batch=map_tensors(torch.Tensor.pin_memory, self.batch))


def moved(batch: Batch, device: torch.device) -> Batch:
    """Return a copy of the batch with every tensor on the device, however it is nested."""
    if device.type != "cpu":
        batch = map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)
    return copy.copy(batch)


def share(count: int, ranks: Ranks) -> list[tuple[int, bool]]:
    """Deal `count` micro-batches out round-robin, and return (index, is_filler) for each of this rank's.

    Every rank gets equally many. A filler repeats an early micro-batch, at zero weight, to make up the
    number.
    """
    rounds = math.ceil(count / ranks.world)
    return [(index % count, index >= count) for index in range(ranks.rank, rounds * ranks.world, ranks.world)]


def step_jobs(mixture: Mixture, step: int, ranks: Ranks) -> list[Job]:
    """Return the jobs for this rank's micro-batches of a step. Steps count from 1."""
    stream, stream_step = mixture.draw(step)
    done = step - 1
    context = Context(
        training=True,
        group=stream.group,
        epoch=mixture.epoch(done),
        progress=done / mixture.total_steps,
    )
    sample_seed = derive_seed(stream.order.seed, "samples", stream_step // stream.order.steps_per_epoch)
    return [
        Job(
            stream.picks(stream_step, index),
            context,
            sample_seed,
            derive_seed(mixture.recipe.run.seed, step, index),
            is_filler,
        )
        for index, is_filler in share(mixture.recipe.train.micro_batches, ranks)
    ]


def training_batches(
    batcher: Batcher, mixture: Mixture, steps: range, ranks: Ranks
) -> Generator[list[MicroBatch], None, None]:
    """Yield this rank's micro-batches, one list per step. A step in `train.skip` gets an empty list."""
    accumulation = mixture.recipe.train.accumulation(ranks.world)
    skips = mixture.recipe.train.skips
    jobs = chain.from_iterable(step_jobs(mixture, step, ranks) for step in steps if not skips(step))
    workers = mixture.recipe.data.workers
    with closing(load(batcher, mixture.datasets, jobs, workers, ranks, ahead=accumulation)) as batches:
        for step in steps:
            yield [] if skips(step) else list(islice(batches, accumulation))


def load(
    batcher: Batcher,
    datasets: Sequence[Dataset],
    jobs: Iterable[Job],
    workers: int,
    ranks: Ranks,
    ahead: int = 1,
) -> Generator[MicroBatch, None, None]:
    """Yield a micro-batch for each job, in order.

    Args:
        batcher: The task's `prepare`, `collate` and `counts`.
        datasets: The datasets that the jobs' picks refer to by index.
        workers: The number of worker processes. With 0, this process decodes.
        ahead: The least number of micro-batches that the workers keep ready.
    """
    allow_more_open_files()
    with closing(_with_remote_bytes(batcher, jobs, datasets)) as supplied:
        yield from _decoded(_Decoder(batcher, datasets), supplied, workers, ranks, ahead)


def _with_remote_bytes(
    batcher: Batcher, jobs: Iterable[Job], datasets: Sequence[Dataset]
) -> Generator[Supplied, None, None]:
    """Yield each job with the bytes of those of its samples that are in remote storage.

    The rank fetches for all its workers, as only it sees enough jobs to merge their requests.
    """

    def spans_to_fetch(piece: tuple[Job, Pick], looked_up: Fetched) -> tuple[ShardFiles, list[Span]]:
        job, pick = piece
        dataset = datasets[pick.dataset]
        if not dataset.files.is_remote:
            return dataset.files, []
        sample = sample_of(dataset, pick.row, looked_up)
        frames = None
        if len(sample.frames) > 1:
            frames = batcher.frames_needed(sample, job.rng(pick), job.context)
        return dataset.files, sample.spans() if frames is None else sample.spans_for_frames(frames)

    if not any(dataset.files.is_remote for dataset in datasets):
        yield from ((job, [None] * len(job.picks)) for job in jobs)
        return
    ahead = fetch_ahead(
        ((job, pick) for job in jobs for pick in job.picks),
        lambda piece: (datasets[piece[1].dataset].index, piece[1].row),
        spans_to_fetch,
        datasets[0].remote,
        has_remote_index=any(dataset.index.is_fetched for dataset in datasets),
    )
    with closing(ahead) as fetched:
        for (job, _), first in fetched:
            yield job, [first, *(others for _, others in islice(fetched, len(job.picks) - 1))]


def _decoded(
    decoder: "_Decoder",
    jobs: Iterable[Supplied],
    workers: int,
    ranks: Ranks,
    ahead: int,
) -> Iterator[MicroBatch]:
    """Run the jobs through a DataLoader, and raise any error that a worker hands back."""
    processes = forking.Workers()
    prefetch = 1 + math.ceil(ahead / workers) if workers else 0
    pinned = ranks.device.type == "cuda"
    dataset = _Posting(decoder, BatchBuffers(prefetch * workers + 1, pinned=pinned)) if workers else decoder
    with warnings.catch_warnings(), forking.keeping_child_handler():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # It would repeat on every rank.
        results: Iterator[MicroBatch | Exception] = iter(
            DataLoader(
                dataset,
                batch_size=None,
                sampler=enumerate(jobs) if workers else jobs,
                num_workers=workers,
                prefetch_factor=prefetch or None,
                pin_memory=pinned,
                worker_init_fn=partial(signals.follow_rank, os.getpid()),
                multiprocessing_context=processes if workers else None,
                timeout=_POLL_SECONDS if workers else 0,
                generator=torch.Generator(),  # Otherwise it draws from the global one.
            )
        )
    while True:
        with processes.watched() if workers else preserving_globals():
            result = _next_result(results, processes)
        if result is None:
            return
        if isinstance(result, Exception):
            raise result
        ranks.heartbeat.beat()
        yield result


def _next_result(
    results: Iterator[MicroBatch | Exception], workers: forking.Workers
) -> MicroBatch | Exception | None:
    """Wait for the next result, or None at the end. A stop breaks off a long wait for the workers."""
    while True:
        try:
            return next(results, None)
        except (RuntimeError, OSError, EOFError) as error:
            workers.check()
            if not str(error).startswith("DataLoader timed out"):
                raise
        waiting.check()


class _Posting(torch.utils.data.Dataset[Any]):
    """A decoder for workers, whose keys are numbered jobs and whose results go through the buffers."""

    def __init__(self, decoder: "_Decoder", buffers: BatchBuffers) -> None:
        self.decoder = decoder
        self.buffers = buffers

    def __getitem__(self, numbered: tuple[int, Supplied]) -> Posted:
        number, supplied = numbered
        return self.buffers.post(number, self.decoder[supplied])


class _Decoder(torch.utils.data.Dataset[Any]):
    """A torch dataset whose keys are jobs and whose items are whole micro-batches."""

    def __init__(self, batcher: Batcher, datasets: Sequence[Dataset]) -> None:
        self.batcher = batcher
        self.datasets = datasets

    def __getitem__(self, supplied: Supplied) -> MicroBatch | Exception:
        try:
            return self._decode(*supplied)
        except (UserError, OSError, waiting.GaveUp) as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.

    def _decode(self, job: Job, fetched: Sequence[Fetched | None]) -> MicroBatch:
        """Prepare each of a job's samples, leaving out the bad ones, and collate them."""
        examples, rows, bad_samples = [], [], []
        # Seeds are derived all at once, as decoding an image in between would empty the processor's caches.
        samples = [
            (sample_of(self.datasets[pick.dataset], pick.row, content), job.rng(pick), job.seed_of(pick))
            for pick, content in zip(job.picks, fetched, strict=True)
        ]
        while samples:
            sample, rng, seed = samples.pop(0)  # Lets go of its video.
            seed_globals(seed)
            try:
                examples.append(self.batcher.prepare(sample, rng, job.context))
                rows.append(sample.row)
            except BadSample as error:
                place = {"dataset": sample.dataset.manifest.fingerprint, **sample.locate()}
                bad_samples.append({**place, "of": len(sample.dataset), "error": str(error)})
        examples = examples or [self._stand_in(job)]
        seed_globals(derive_seed(job.seed, "collate"))
        batch = self.batcher.collate(examples, np.random.default_rng(job.seed), job.context)
        if job.is_filler:
            return MicroBatch(job, batch, self.batcher.counts(batch), rows=[], bad_samples=[])
        return MicroBatch(job, batch, self.batcher.counts(batch), rows, bad_samples)

    def _stand_in(self, job: Job) -> Any:
        """Prepare any good sample, to run at zero weight when none of a micro-batch's own decodes."""
        first = job.picks[0]
        dataset = self.datasets[first.dataset]
        rows = next(rows for rows in dataset.groups.values() if first.row in rows)
        for row in rows[:: math.ceil(len(rows) / _STAND_IN_TRIES)]:
            pick = first._replace(row=row)
            seed_globals(job.seed_of(pick))
            try:
                return self.batcher.prepare(dataset[row], job.rng(pick), job.context)
            except BadSample as error:
                cause = error
        raise UserError(
            f"{dataset.path}: none of its {job.context.group} that were tried can be used: {cause}"
        )
