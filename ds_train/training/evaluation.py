"""One pass of a model over a dataset, for validation, `eval` and `predict`.

Each sample counts once. Micro-batches and their seeds are fixed, so the result does not depend on the ranks.
"""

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
from ds_train.distributed.roll_call import Interrupted
from ds_train.distributed.team import RankTeam
from ds_train.task import Batch, Context, Engine, Result, Team
from ds_train.toolkit.contrastive import with_contrasts
from ds_train.tracking.step_results import add_totals, weighted_means
from ds_train.training.failure_limits import check_most_are_good
from ds_train.training.loss_totals import LossTotals
from ds_train.util.seeds import derive_seed

_SEED = derive_seed("evaluation")


@dataclass
class DatasetPass:
    """A pass over one dataset, shared between the ranks. Engines know it as `task.Evaluation`.

    Attributes:
        report: Is given the samples that failed to decode.
        interrupted: Is asked before each micro-batch whether to break off.
        in_training: Whether a training job is waiting for the result.
        match_classes: Gives another dataset the model's numbering of classes.
        loss_names: Every key that `losses` could report, even those that had nothing to count.
    """

    engine: Engine[Any]
    model: nn.Module
    dataset: Dataset
    ranks: Ranks
    report: Callable[[list[dict[str, Any]]], None]
    interrupted: Callable[[], bool] = lambda: False
    in_training: bool = False
    match_classes: Callable[[Dataset], Dataset] = lambda dataset: dataset
    team: Team = field(init=False)
    loss_names: list[str] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.team = RankTeam(self.ranks, self.interrupted)
        self._is_tried = np.zeros(len(self.dataset), bool)
        self._failed: dict[int, dict[str, Any]] = {}

    def over(self, path: Location | str) -> "DatasetPass":
        """Start a pass of the same model over another dataset."""
        return replace(self, dataset=self.match_classes(Dataset(path, self.dataset.remote)))

    def scores(self, *, losses_only: bool = False) -> dict[str, float]:
        """Compute the task's metrics, or its losses alone, and say how many samples they cover."""
        metrics = self.losses() if losses_only else self.metrics()
        return metrics | {name: count for name, count in self.coverage().items() if name not in metrics}

    def coverage(self) -> dict[str, float]:
        """Count the samples used and left out so far. Raises if most were left out."""
        tried = int(self._is_tried.sum())
        if self._failed:
            check_most_are_good(self.engine.recipe, len(self._failed), tried, self._failed[max(self._failed)])
        return {"samples": tried - len(self._failed), "bad_samples": len(self._failed)} if tried else {}

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        """Compute the task's own metrics."""
        self.ranks.seed_generators(_SEED)
        return self.engine.evaluate(self.model, self)

    @torch.no_grad()
    def preview(self) -> np.ndarray | None:
        """Have the task draw its preview, as uint8 [height, width, 3], if it has one."""
        count = self.engine.recipe.eval.previews
        return self.engine.preview(self.model, self, count) if count else None

    @torch.no_grad()
    def losses(self, micro_batches: int | None = None) -> dict[str, float]:
        """Compute each loss term, their weighted total and each measure.

        Every rank calls the model equally often, so this also works on a partitioned model.

        Args:
            micro_batches: Stop after so many of each kind of sample.
        """
        totals: dict[str, tuple[float, float]] = {}
        weights: dict[str, float] = {}
        for group, rows in self.engine.recipe.kinds_in(self.dataset).items():
            context = Context(training=False, group=group)
            # Stored neighbours may be captions of one video, which would make poor negatives.
            shuffled = [int(rows[index]) for index in Permutation(len(rows), _SEED)]
            jobs = self._jobs(context, shuffled)[:micro_batches]
            own_jobs = [
                replace(jobs[index], is_filler=is_filler) for index, is_filler in share(len(jobs), self.ranks)
            ]

            group_weights = self.engine.weights(context)
            own_totals = LossTotals(group_weights)
            for micro_batch in self._load(own_jobs):
                outcome = self.engine.losses(self.model, micro_batch.on(self.ranks.device))
                own_totals.add(with_contrasts(outcome), micro_batch)
            merged = own_totals.merge(self.ranks)

            self._note_coverage(jobs, merged.bad_samples)
            weights.update(group_weights)
            add_totals(totals, merged.totals)
        self.loss_names = ["loss", *(f"loss/{name}" if name in weights else name for name in totals)]
        return weighted_means(totals, weights)

    def map(
        self, function: Callable[[Batch], Result], rows: Sequence[int], context: Context | None = None
    ) -> list[tuple[list[int], Result]]:
        """Apply `function` to each micro-batch of `rows` on some rank, as `task.Evaluation.map` describes."""
        jobs = []
        for group, members in self.dataset.groups.items():
            group_rows = [row for row in rows if row in members]
            jobs += self._jobs(context or Context(training=False, group=group), group_rows)

        own_indices = range(self.ranks.rank, len(jobs), self.ranks.world)
        own_results = {}
        own_bad_samples = []
        for index, micro_batch in zip(
            own_indices, self._load([jobs[index] for index in own_indices]), strict=True
        ):
            own_bad_samples += micro_batch.bad_samples
            if micro_batch.rows:
                own_results[index] = (micro_batch.rows, function(micro_batch.on(self.ranks.device)))

        by_rank = self.ranks.gather((own_results, own_bad_samples))
        self._note_coverage(jobs, [sample for _, bad_samples in by_rank for sample in bad_samples])
        results = {index: result for of_rank, _ in by_rank for index, result in of_rank.items()}
        return [results[index] for index in sorted(results)]

    def _note_coverage(self, jobs: list[Job], bad_samples: list[dict[str, Any]]) -> None:
        self._is_tried[[pick.row for job in jobs for pick in job.picks]] = True
        self._failed.update((sample["row"], sample) for sample in bad_samples)
        self.report(bad_samples)

    def _jobs(self, context: Context, rows: list[int]) -> list[Job]:
        """Cut rows into micro-batches, each with a seed that depends only on its place."""
        recipe = self.engine.recipe
        size = recipe.micro_batch_of(context.group, recipe.eval.micro_batch or recipe.train.micro_batch)
        picks = [Pick(0, row) for row in rows]
        sample_seed = _SEED + int(context.epoch)
        return [
            Job(
                picks[start : start + size],
                context,
                sample_seed,
                derive_seed("evaluation", context.group, start),
            )
            for start in range(0, len(rows), size)
        ]

    def _load(self, jobs: list[Job]) -> Iterator[MicroBatch]:
        """Yield the jobs' micro-batches with the generators seeded. If any rank breaks off, all raise."""
        workers = min(self.engine.recipe.data.workers, len(jobs))
        broke_off = False
        for micro_batch in load(self.engine, [self.dataset], jobs, workers, self.ranks):
            broke_off = self.interrupted()
            if broke_off:
                break
            self.ranks.seed_generators(micro_batch.job.seed)
            yield micro_batch
        if any(self.ranks.gather(broke_off)):
            raise Interrupted
