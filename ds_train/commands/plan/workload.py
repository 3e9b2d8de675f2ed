"""A recipe's model on the meta device, and real micro-batches to try on it."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from data_tools.errors import UserError
from data_tools.generators import GENERATORS
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from ds_train.commands.plan.footprint import Footprint, ModelSizes, footprint
from ds_train.config import Recipe
from ds_train.data.loader import Job, MicroBatch, load
from ds_train.data.mixture import Mixture, Pick
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.assets import write_assets
from ds_train.recipe.registry import engine_type
from ds_train.run.folder import open_datasets
from ds_train.task import Context, Engine
from ds_train.tracking.dry_run import META, dry_run, meta_model
from ds_train.zero.groups import optimizer_groups
from ds_train.zero.tuning import tuned

_GENERATED_RECORDS = 9


class Demand(NamedTuple):
    """What one micro-batch needs: the bytes of the largest kind of sample, and the mean FLOPs over steps."""

    activation_bytes: float
    flops: float


class Workload:
    """A task's model on the meta device, with the data to measure it on.

    Args:
        engine: The task's engine.
        datasets: The training datasets, by name.
        on_gpu: Whether to count what a GPU's kernels keep, and not a CPU's.

    Attributes:
        micro_batches: `_micro_batches`, cached.
        demand: `_demand`, cached.
    """

    def __init__(self, engine: Engine[Any], datasets: Mapping[str, Dataset], on_gpu: bool = True) -> None:
        self.engine = engine
        self.recipe = engine.recipe
        self.on_gpu = on_gpu
        self._datasets = datasets
        # For each kind of sample, the datasets that have it and their rows.
        self._kinds: dict[str, list[tuple[Dataset, Sequence[int]]]] = {}
        for dataset in datasets.values():
            engine.check_dataset(dataset)
        engine.start_training(list(datasets.values()))
        for dataset in datasets.values():
            for kind, rows in engine.training_rows(dataset).items():
                self._kinds.setdefault(kind, []).append((dataset, rows))
        if not self._kinds:
            raise UserError("data.train has no kind of sample that this recipe uses")
        self._model = cache(lambda recomputes: meta_model(engine, recomputes))
        self.sizes = self._sizes(self._model(self.recipe.train.checkpoint_activations))
        self.micro_batches = cache(self._micro_batches)
        self.demand = cache(self._demand)

    @cached_property
    def steps(self) -> int | None:
        """The run's length, or None if it is given in epochs and the samples are generated."""
        if not self.recipe.data.train:
            return self.recipe.train.steps
        return Mixture(self.recipe, self._datasets, rows_of=self.engine.training_rows).total_steps

    def _sizes(self, model: nn.Module) -> ModelSizes:
        """Count the model's parameters and buffers, and the task's frozen networks."""
        frozen = [network.on(META) for network in self.engine.frozen()]
        groups = optimizer_groups(self.engine, model)
        sizes = [[tensor.numel() for tensor in group.parameters.values()] for group in groups]
        return ModelSizes(
            groups=sizes,
            rules=[group.rule for group in groups],
            untrained=sum(tensor.numel() for tensor in model.parameters() if not tensor.requires_grad),
            buffer_bytes=sum(tensor.nbytes for tensor in model.buffers()),
            frozen_bytes=sum(tensor.nbytes for network in frozen for tensor in network.state_dict().values()),
        )

    def _micro_batches(self, size: int) -> list[MicroBatch]:
        """Load one micro-batch of each kind of sample, from the dataset that has most of that kind."""
        batches: list[MicroBatch] = []
        for kind, parts in self._kinds.items():
            dataset, rows = max(parts, key=lambda part: len(part[1]))
            count = self.recipe.micro_batch_of(kind, size)
            picks = [Pick(0, int(rows[index * len(rows) // count])) for index in range(count)]
            batches += load(self.engine, [dataset], [Job(picks, Context(True, kind), 0, 0)], 0, Ranks())
        return batches

    def _demand(self, size: int, recomputes: bool) -> Demand:
        """Dry-run micro-batches of this size, with activation checkpointing if `recomputes`."""
        model = self._model(recomputes)
        costs = [
            dry_run(
                self.engine,
                model,
                loaded.batch,
                self.on_gpu,
                self.engine.negatives_span_step(loaded.job.context),
            )
            for loaded in self.micro_batches(size)
        ]
        steps = [
            sum(len(rows) for _, rows in parts) / self.recipe.micro_batch_of(kind, size)
            for kind, parts in self._kinds.items()
        ]
        flops = sum(cost.flops * share for cost, share in zip(costs, steps, strict=True)) / sum(steps)
        return Demand(max(cost.activation_bytes for cost in costs), flops)

    def footprint(self, config: dict[str, Any], recipe: Recipe, gpus: int) -> Footprint:
        """Size the model's states under `recipe`, whose layout may not be the engine's, and its `config`."""
        return footprint(tuned(config, self.sizes.trained, self.on_gpu), self.sizes, recipe, gpus)

    def loader_bytes(self, gpus: int) -> int:
        """Size what one rank's loader holds: a step in use, and what its workers have ready."""
        batch = max(
            sum(value.nbytes for value in loaded.batch.values() if isinstance(value, Tensor))
            for loaded in self.micro_batches(self.recipe.train.micro_batch)
        )
        return batch * 2 * (self.recipe.train.accumulation(gpus) + self.recipe.data.workers)


@contextmanager
def open_workload(
    recipe: Recipe, on_gpu: bool = True, opened: Mapping[str, Dataset] | None = None
) -> Iterator[Workload]:
    """Yield a recipe's workload, with its assets in a temporary folder.

    Args:
        recipe: If it has no `data.train`, a few generated samples stand in.
        on_gpu: Whether to count what a GPU's kernels keep, and not a CPU's.
        opened: The datasets of `data.train`, if the caller has opened them.
    """
    with tempfile.TemporaryDirectory() as temporary:
        assets = Path(temporary, "assets")
        shards = Path(temporary, "data")
        datasets = opened or open_datasets(recipe.data.train, recipe)
        if not datasets:
            generator = getattr(recipe, "generator", recipe.task)
            if generator not in GENERATORS:
                raise UserError("no training data: pass data.train=DATASET")
            write_dataset(GENERATORS[generator]("train", _GENERATED_RECORDS, 0), shards, PackOptions())
            datasets = {"generated": Dataset(shards)}
        write_assets(engine_type(recipe), recipe, datasets.values(), assets, shapes_only=True)
        yield Workload(engine_type(recipe)(recipe, assets), datasets, on_gpu)
