"""Decide which stream each optimizer step draws from.

A stream is one kind of sample, such as stills or clips, from one dataset or from all of them pooled.
"""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train.config import Recipe
from ds_train.data.order import ORDER_VERSION, StreamOrder
from ds_train.data.rebatching import Order, continued
from ds_train.util.seeds import derive_seed

log = logging.getLogger(__name__)

# A cache's attribute for its source's fingerprint and group. It is shuffled alike, to give the same run.
CACHE_OF = "cache_of"


# A new run may leave out this share of a dataset, such as a few stray stills among clips.
_MOST_UNUSED_SHARE = 0.01


class Pick(NamedTuple):
    """One sample to load: the index of its dataset, and its row there."""

    dataset: int
    row: int
    # Which part of its stream it comes from, so that a repeat has random draws of its own.
    part: int = 0


@dataclass(frozen=True)
class Stream:
    """The samples that may share a batch, and the order in which they are used."""

    name: str
    # Stays the same when a dataset is renamed or moved.
    key: str
    # The name of its dataset, or nothing if it is pooled.
    source: str
    group: str
    # Datasets and their rows, end to end. A repeated dataset is several parts.
    parts: Sequence[tuple[int, Sequence[int]]]
    micro_batch: int
    order: Order
    # Added to the steps that it has had, to give its place in `order`, which counts batches of today's size.
    shift: int = 0

    def picks(self, step: int, micro_batch: int) -> list[Pick]:
        """Return the samples of one micro-batch of the stream's own `step`. Both count from 0."""
        slots = range(micro_batch * self.micro_batch, (micro_batch + 1) * self.micro_batch)
        starts = [0, *accumulate(len(rows) for _, rows in self.parts)]
        picks = []
        for position in self.order.rows(step, slots):
            part = bisect_right(starts, position) - 1
            dataset, rows = self.parts[part]
            picks.append(Pick(dataset, int(rows[position - starts[part]]), part))
        return picks


class _Turns:
    """Deals steps out among streams: evenly spaced by their `shares`, or in sequence by their `lengths`."""

    def __init__(self, recipe: Recipe, shares: Sequence[Fraction], lengths: Sequence[int]) -> None:
        self._is_sequential = recipe.data.mix == "sequential"
        self._starts = [0, *accumulate(lengths)]
        self.steps = self._starts[-1]
        # For each stream: its share of the steps that earlier streams leave, and a random phase.
        self._turns = [
            (
                share and share / sum(shares[index:]),
                Fraction(derive_seed(recipe.run.seed, "mixture", index) % 1024, 1024),
            )
            for index, share in enumerate(shares)
        ]

    def deal(self, steps: int) -> Iterator[int]:
        """Yield, for each stream, how many of the first `steps` go to it."""
        if self._is_sequential:
            for start, stop in pairwise(self._starts):
                epoch, within = divmod(steps, self.steps)
                yield epoch * (stop - start) + min(max(within, start), stop) - start
            return
        # Each stream in turn takes its share, evenly spaced, of the steps that earlier streams left.
        for share, phase in self._turns:
            taken = math.floor(steps * share + phase)
            steps -= taken
            yield taken


class Mixture:
    """The streams of a run's training data, and the steps that each one gets.

    Steps count from 1. An epoch has as many steps as the streams have whole batches.

    Args:
        datasets: The training datasets, by their names in `data.train`.
        start: A branch's `mixture_start`: the step at which this mixture took over, and the steps that each
            stream had taken by then. Its `batch_changes` say when the batch had which other size.
        rows_of: The engine's `training_rows`. Checks that have no engine yet count every row of each kind.
        order_version: The version of the order of samples that the run began with.
    """

    def __init__(
        self,
        recipe: Recipe,
        datasets: Mapping[str, Dataset],
        start: Mapping[str, Any] | None = None,
        rows_of: Callable[[Dataset], Mapping[str, Sequence[int]]] | None = None,
        order_version: int = ORDER_VERSION,
    ) -> None:
        self._rows_of = rows_of or recipe.kinds_in
        self._start = start or {"step": 0, "taken": {}}
        self._batch_changes = self._start.get("batch_changes", [])
        self._order_version = order_version
        self.recipe = recipe
        self.datasets = list(datasets.values())
        self.streams: list[Stream] = []
        # Describes each dataset of which too much would never be trained on.
        self._lost_data: list[str] = []
        shares: list[Fraction] = []
        entries = {index: recipe.data.train[name] for index, name in enumerate(datasets)}
        separate = {name: {index: entries[index]} for index, name in enumerate(datasets)}
        sources = {"": entries} if recipe.data.mix == "pooled" else separate
        for name, members in sources.items():
            streams = self._streams(name, {index: entry.repeat for index, entry in members.items()})
            lengths = [stream.order.steps_per_epoch for stream in streams]
            weight = Fraction(str(next(iter(members.values())).weight or sum(lengths)))
            self.streams += streams
            shares += [weight * length / sum(lengths) for length in lengths]
        lengths = [stream.order.steps_per_epoch for stream in self.streams]
        self._turns = _Turns(recipe, shares, lengths)
        self.steps_per_epoch = sum(lengths)
        # After a change of the batch: what is added to a step to count epochs, and how that epoch ends.
        self._epoch_shift = 0
        self._rest_of_epoch = _Turns(recipe, [], [])
        if self._batch_changes:
            self._follow_batch_change(self._batch_changes[-1])
        self.total_steps = recipe.train.total_steps(self.steps_per_epoch)
        if recipe.train.epochs:
            self.total_steps -= self._epoch_shift

    def _follow_batch_change(self, change: Mapping[str, Any]) -> None:
        """Carry the count of epochs over the last change of the batch, and let the streams finish theirs."""
        taken = [change["taken"].get(stream.key, 0) for stream in self.streams]
        positions = [steps + stream.shift for steps, stream in zip(taken, self.streams, strict=True)]
        of_former_streams = (change["step"] - sum(taken)) * change["global_batch"]
        position = sum(positions) + of_former_streams // self.recipe.train.global_batch
        self._epoch_shift = position - change["step"]

        has_weights = any(entry.weight for entry in self.recipe.data.train.values())
        if not has_weights and not self._start["taken"]:  # Only then do all streams end an epoch together.
            epochs = position // self.steps_per_epoch + 1
            rests = [
                max(0, epochs * stream.order.steps_per_epoch - steps)
                for stream, steps in zip(self.streams, positions, strict=True)
            ]
            self._rest_of_epoch = _Turns(self.recipe, list(map(Fraction, rests)), rests)
        if change["step"] > self._start["step"]:
            self._start = change

    def _streams(self, name: str, repeats: Mapping[int, int]) -> list[Stream]:
        """Make a stream for each kind of sample that fills a batch. `repeats` is by dataset index."""
        recipe = self.recipe
        streams = []
        too_small = []
        kinds: dict[str, list[tuple[int, Sequence[int]]]] = {}
        for index, repeat in repeats.items():
            for group, rows in self._rows_of(self.datasets[index]).items():
                kinds.setdefault(group, []).extend([(index, rows)] * repeat)
        for group, parts in kinds.items():
            size = recipe.micro_batch_of(group, recipe.train.micro_batch)
            count = sum(len(rows) for _, rows in parts)
            batch = size * recipe.train.micro_batches
            if batch % recipe.lanes:
                raise UserError(f"data.lanes ({recipe.lanes}) must divide the batch of {group} ({batch})")
            if count < batch:
                too_small.append(f"its {count} {group} do not fill one global batch of {batch}")
                continue
            manifests = [self.datasets[index].manifest for index, _ in parts]
            origins = (
                part
                for manifest in manifests
                for part in manifest.attributes.get(CACHE_OF, [manifest.fingerprint, group])
            )
            seed = derive_seed(recipe.run.seed, *origins)
            order = StreamOrder(count, batch, recipe.lanes, seed, self._order_version)
            label = name if name and len(kinds) == 1 else f"{name}/{group}".lstrip("/")
            key = "+".join(manifest.fingerprint for manifest in manifests) + f"/{group}"
            streams.append(Stream(label, key, name, group, parts, size, *self._continued(order, key, group)))
        place = self.datasets[next(iter(repeats))].path if len(repeats) == 1 else "data.train"
        if not streams:
            raise UserError(f"{place}: {' and '.join(too_small)}; lower train.global_batch")
        total = sum(len(rows) for parts in kinds.values() for _, rows in parts)
        if total - sum(stream.order.size for stream in streams) > _MOST_UNUSED_SHARE * total:
            self._lost_data.append(f"{place}: {' and '.join(too_small)}")
        for problem in too_small:
            log.warning("%s: %s, so they are not used", place, problem)
        return streams

    def _continued(self, newest: StreamOrder, key: str, group: str) -> tuple[Order, int]:
        """Follow a stream through the run's earlier batch sizes. Return its order and its `shift`."""
        orders = []
        for change in self._batch_changes:
            micro_batches = change["global_batch"] // change["micro_batch"]
            batch = micro_batches * self.recipe.micro_batch_of(group, change["micro_batch"])
            orders.append(replace(newest, batch=batch, lanes=change["lanes"]))
        orders.append(newest)
        order: Order = orders[0]
        shift = 0
        for change, after in zip(self._batch_changes, orders[1:], strict=True):
            if after.steps_per_epoch:  # Otherwise the stream was too small for that batch, and sat it out.
                taken = change["taken"].get(key, 0)
                order, position = continued(order, taken + shift, after)
                shift = position - taken
        return order, shift

    def draw(self, step: int) -> tuple[Stream, int]:
        """Return the stream of this step, and the stream's own step in its order, which counts from 0."""
        before = self.stream_steps(step - 1)
        after = self.stream_steps(step)
        stream = next(stream for stream in self.streams if after[stream.key] > before[stream.key])
        return stream, before[stream.key] + stream.shift

    def stream_steps(self, done: int) -> dict[str, int]:
        """Return how many of the first `done` steps each stream has had, in this run and its ancestors."""
        since = done - self._start["step"]
        finishing = min(since, self._rest_of_epoch.steps)
        steps = dict(self._start["taken"])
        for dealt in (self._rest_of_epoch.deal(finishing), self._turns.deal(since - finishing)):
            for stream, taken in zip(self.streams, dealt, strict=False):
                steps[stream.key] = steps.get(stream.key, 0) + taken
        return steps

    def check_new_run(self, done: int) -> None:
        """Refuse a new run or branch that has no step to take after `done`, or that would leave data out.

        A run that resumes is not checked, because it can no longer change its batch size or its data.
        """
        if self._lost_data:
            raise UserError(
                f"{self._lost_data[0]}, so they would never be trained on. "
                "Lower train.global_batch, or pack the dataset without them."
            )
        if done >= self.total_steps:
            raise UserError(
                f"the branch starts at step {done} and ends at step {self.total_steps}; raise train.steps"
            )

    def epoch(self, done: int) -> float:
        """Return how many epochs have passed after `done` steps."""
        return (done + self._epoch_shift) / self.steps_per_epoch

    def is_due(self, every: int | str, step: int) -> bool:
        """Return whether an interval of the recipe ends at this step. The run's last step ends them all.

        Args:
            every: A number of steps (0 for never), "N epochs", or "dataset" for the end of each dataset.
        """
        if step == self.total_steps:
            return True
        if isinstance(every, int):
            return every > 0 and step % every == 0
        if every != "dataset":
            return (step + self._epoch_shift) % (int(every.split()[0]) * self.steps_per_epoch) == 0
        stream, before = self.draw(step)
        last = [other for other in self.streams if other.source == stream.source][-1]
        return stream is last and (before + 1) % stream.order.steps_per_epoch == 0
