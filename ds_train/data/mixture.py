"""Which stream each optimizer step draws from. A stream is one kind of sample from one dataset."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train.config import Recipe
from ds_train.data.order import StreamOrder
from ds_train.seeds import derive_seed

log = logging.getLogger(__name__)

# A cache's attribute for its source's fingerprint and group. It is shuffled alike, to give the same run.
CACHE_OF = "cache_of"


@dataclass(frozen=True)
class Stream:
    name: str
    # Stays the same when the dataset is renamed or moved.
    key: str
    dataset: int
    group: str
    first_row: int
    micro_batch: int
    order: StreamOrder

    def rows(self, step: int, micro_batch: int) -> list[int]:
        slots = range(micro_batch * self.micro_batch, (micro_batch + 1) * self.micro_batch)
        return [self.first_row + row for row in self.order.rows(step, slots)]


class Mixture:
    """Steps count from 1. An epoch has as many steps as the streams have whole batches.

    `start` is a run's `mixture_start`, if it has one.
    """

    def __init__(
        self,
        recipe: Recipe,
        datasets: Mapping[str, Dataset],
        micro_batch: Callable[[str, int], int] = lambda group, usual: usual,
        start: Mapping[str, Any] | None = None,
    ) -> None:
        self._start = start or {"step": 0, "taken": {}}
        self.recipe, self.datasets = recipe, list(datasets.values())
        self.streams: list[Stream] = []
        shares: list[Fraction] = []
        for position, name in enumerate(datasets):
            streams = self._streams(name, position, micro_batch)
            lengths = [stream.order.steps_per_epoch for stream in streams]
            weight = Fraction(str(recipe.data.train[name].weight or sum(lengths)))
            self.streams += streams
            shares += [weight * length / sum(lengths) for length in lengths]
        self._turns = [
            (share / sum(shares[at:]), Fraction(derive_seed(recipe.run.seed, "mixture", at) % 1024, 1024))
            for at, share in enumerate(shares)
        ]
        self._starts = [0, *accumulate(stream.order.steps_per_epoch for stream in self.streams)]
        self.steps_per_epoch = self._starts[-1]
        self.total_steps = recipe.train.total_steps(self.steps_per_epoch)

    def _streams(self, name: str, position: int, micro_batch: Callable[[str, int], int]) -> list[Stream]:
        recipe, dataset = self.recipe, self.datasets[position]
        streams, too_small = [], []
        for group, rows in dataset.groups.items():
            size = micro_batch(group, recipe.train.micro_batch)
            batch = size * recipe.train.micro_batches
            if batch % recipe.lanes:
                raise UserError(f"data.lanes ({recipe.lanes}) must divide the batch of {group} ({batch})")
            if len(rows) < batch:
                too_small.append(f"its {len(rows)} {group} do not fill one global batch of {batch}")
                continue
            source = dataset.manifest.attributes.get(CACHE_OF, [dataset.manifest.fingerprint, group])
            seed = derive_seed(recipe.run.seed, *source)
            label = name if len(dataset.groups) == 1 else f"{name}/{group}"
            streams.append(
                Stream(
                    label,
                    f"{dataset.manifest.fingerprint}/{group}",
                    position,
                    group,
                    rows.start,
                    size,
                    StreamOrder(len(rows), batch, recipe.lanes, seed),
                )
            )
        if not streams:
            raise UserError(f"{dataset.path}: {' and '.join(too_small)}; lower train.global_batch")
        for problem in too_small:
            log.warning("%s: %s, so they are not used", dataset.path, problem)
        return streams

    def draw(self, step: int) -> tuple[Stream, int]:
        """The stream of this step, and how many steps that stream has had before it."""
        before, after = self.stream_steps(step - 1), self.stream_steps(step)
        stream = next(stream for stream in self.streams if after[stream.key] > before[stream.key])
        return stream, before[stream.key]

    def stream_steps(self, done: int) -> dict[str, int]:
        """The position in the data: how many steps each stream has had, in this run and its ancestors."""
        steps = dict(self._start["taken"])
        for stream, taken in zip(self.streams, self._deal(done - self._start["step"]), strict=True):
            steps[stream.key] = steps.get(stream.key, 0) + taken
        return steps

    def _deal(self, steps: int) -> Iterator[int]:
        """How many of the mixture's first `steps` go to each stream."""
        if self.recipe.data.mix == "sequential":
            epoch, within = divmod(steps, self.steps_per_epoch)
            for start, stop in pairwise(self._starts):
                yield epoch * (stop - start) + min(max(within, start), stop) - start
            return
        # Each stream in turn takes its share, evenly spaced, of the steps that earlier streams left.
        for share, phase in self._turns:
            taken = math.floor(steps * share + phase)
            steps -= taken
            yield taken

    def check_steps_remain(self, done: int) -> None:
        if done >= self.total_steps:
            raise UserError(
                f"the branch starts at step {done} and ends at step {self.total_steps}; raise train.steps"
            )

    def is_due(self, every: int | str, step: int) -> bool:
        """Whether an interval of the recipe ends at this step. The run's last step ends them all."""
        if step == self.total_steps:
            return True
        if isinstance(every, int):
            return every > 0 and step % every == 0
        if every != "dataset":
            return step % (int(every.split()[0]) * self.steps_per_epoch) == 0
        stream, before = self.draw(step)
        last = [other for other in self.streams if other.dataset == stream.dataset][-1]
        return stream is last and (before + 1) % stream.order.steps_per_epoch == 0
