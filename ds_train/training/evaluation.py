"""Evaluation that counts each sample once, in fixed micro-batches with fixed seeds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from data_tools.reader import Dataset
from data_tools.storage.location import Location
from ds_train.data.loader import Job, MicroBatch, load, share
from ds_train.data.mixture import Pick
from ds_train.data.order import Permutation
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.team import Interrupted, RankTeam
from ds_train.task import Batch, Context, Engine, Result, Team
from ds_train.toolkit.contrastive import with_contrasts
from ds_train.tracking.step_results import add_totals, weighted_means
from ds_train.training.failure_limits import check_most_are_good
from ds_train.training.loss_totals import LossTotals
from ds_train.util.seeds import derive_seed

Report = Callable[[list[dict[str, Any]]], None]


@dataclass
class DatasetPass:
    """The core's `task.Evaluation`."""

    engine: Engine[Any]
    model: nn.Module
    dataset: Dataset
    ranks: Ranks
    # Hears of samples that failed to decode.
    report: Report
    # Asked before each micro-batch.
    interrupted: Callable[[], bool] = lambda: False
    in_training: bool = False
    # Gives another dataset the model's numbering of classes.
    match_classes: Callable[[Dataset], Dataset] = lambda dataset: dataset
    team: Team = field(init=False)
    # All that `losses` can report, with what had nothing to count.
    loss_names: list[str] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.team = RankTeam(self.ranks, self.interrupted)
        self._is_tried = np.zeros(len(self.dataset), bool)
        self._failed: dict[int, dict[str, Any]] = {}

    def over(self, path: Location | str) -> "DatasetPass":
        return replace(self, dataset=self.match_classes(Dataset(path, self.dataset.remote)))

    def coverage(self) -> dict[str, float]:
        """How many samples have been used so far, and how many left out. Refuses if most were left out."""
        tried = int(self._is_tried.sum())
        if self._failed:
            check_most_are_good(self.engine.recipe, len(self._failed), tried, self._failed[max(self._failed)])
        return {"samples": tried - len(self._failed), "bad_samples": len(self._failed)} if tried else {}

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        self.ranks.seed_generators(derive_seed("evaluation"))
        return self.engine.evaluate(self.model, self)

    def scores(self, losses_only: bool = False) -> dict[str, float]:
        """The task's metrics, or its losses alone, followed by how many samples they cover."""
        metrics = self.losses() if losses_only else self.metrics()
        return metrics | {name: count for name, count in self.coverage().items() if name not in metrics}

    @torch.no_grad()
    def preview(self) -> np.ndarray | None:
        count = self.engine.recipe.eval.previews
        return self.engine.preview(self.model, self, count) if count else None

    @torch.no_grad()
    def losses(self, micro_batches: int | None = None) -> dict[str, float]:
        """Every rank makes the same number of passes, so this also works on a partitioned model.

        Args:
            micro_batches: Stop after so many of each kind of sample.
        """
        totals: dict[str, tuple[float, float]] = {}
        weights: dict[str, float] = {}
        for group, rows in self.engine.recipe.kinds_in(self.dataset).items():
            # Stored neighbours may be captions of one video, which would make poor negatives.
            order = Permutation(len(rows), derive_seed("evaluation"))
            jobs = self._jobs(Context(False, group), [int(rows[at]) for at in order])[:micro_batches]
            terms = self.engine.weights(Context(False, group))
            tally = LossTotals(terms)
            own = [replace(jobs[at], is_filler=is_filler) for at, is_filler in share(len(jobs), self.ranks)]
            for batch in self._load(own):
                outcome = self.engine.losses(self.model, batch.on(self.ranks.device))
                tally.add(with_contrasts(outcome), batch)
            merged = tally.merge(self.ranks)
            self._note(jobs, merged.bad_samples)
            weights.update(terms)
            add_totals(totals, merged.totals)
        self.loss_names = ["loss", *(f"loss/{name}" if name in weights else name for name in totals)]
        return weighted_means(totals, weights)

    def map(
        self, function: Callable[[Batch], Result], rows: Sequence[int], context: Context | None = None
    ) -> list[tuple[list[int], Result]]:
        jobs = [
            job
            for group, members in self.dataset.groups.items()
            for job in self._jobs(context or Context(False, group), [row for row in rows if row in members])
        ]
        own = range(self.ranks.rank, len(jobs), self.ranks.world)
        results, bad_samples = {}, []
        for position, batch in zip(own, self._load([jobs[at] for at in own]), strict=True):
            bad_samples += batch.bad_samples
            if batch.rows:
                results[position] = (batch.rows, function(batch.on(self.ranks.device)))
        parts = self.ranks.gather((results, bad_samples))
        self._note(jobs, [sample for _, samples in parts for sample in samples])
        merged = {position: result for part, _ in parts for position, result in part.items()}
        return [merged[position] for position in sorted(merged)]

    def _note(self, jobs: list[Job], bad_samples: list[dict[str, Any]]) -> None:
        self._is_tried[[pick.row for job in jobs for pick in job.picks]] = True
        self._failed.update((sample["row"], sample) for sample in bad_samples)
        self.report(bad_samples)

    def _jobs(self, context: Context, rows: list[int]) -> list[Job]:
        recipe, group, picks = self.engine.recipe, context.group, [Pick(0, row) for row in rows]
        size = recipe.micro_batch_of(group, recipe.eval.micro_batch or recipe.train.micro_batch)
        sample_seed = derive_seed("evaluation") + int(context.epoch)
        return [
            Job(picks[start : start + size], context, sample_seed, derive_seed("evaluation", group, start))
            for start in range(0, len(rows), size)
        ]

    def _load(self, jobs: list[Job]) -> Iterator[MicroBatch]:
        workers = min(self.engine.recipe.data.workers, len(jobs))
        broke_off = False
        for batch in load(self.engine, [self.dataset], jobs, workers, self.ranks):
            if broke_off := self.interrupted():
                break
            self.ranks.seed_generators(batch.job.seed)
            yield batch
        if any(self.ranks.gather(broke_off)):
            raise Interrupted
