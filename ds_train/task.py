"""What an engine tells the core about its task.

An engine holds no loop, rank, collective, precision or checkpoint code. Its randomness comes from the
generators it is given, or from the global ones of torch, NumPy and Python, which the core seeds.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from data_tools.errors import UserError
from data_tools.reader import Dataset, Sample
from data_tools.shards.record import Record
from data_tools.storage.location import Location
from ds_train.config import Recipe, Section
from ds_train.frozen import Frozen, seeded
from ds_train.tensors.stored import StoredTensor, in_memory

TaskRecipe = TypeVar("TaskRecipe", bound=Recipe)
Work = TypeVar("Work")
Result = TypeVar("Result")
Summary = TypeVar("Summary")
Batch = dict[str, Any]
# Opens a weights file.
Reader = Callable[[Path], dict[str, StoredTensor]]
# The field in which a cache says why one of its source's samples could not be used.
UNUSABLE = "unusable"


@dataclass(frozen=True)
class Context:
    """Where a sample or micro-batch stands in the run."""

    training: bool
    # The kind of sample, such as "stills" or "clips". A micro-batch never mixes kinds.
    group: str
    # Fractional epochs done, and the share of the run done.
    epoch: float = 0.0
    progress: float = 1.0


@dataclass(frozen=True)
class ParameterGroup:
    name: str
    lr_scale: float = 1.0
    decay: bool = True
    # The loss terms that train this group; empty means all. It holds still in steps that count none of them.
    terms: tuple[str, ...] = ()


class Pairs(NamedTuple):
    """Unit embeddings from a dual encoder: at most one row per sample, matching that of the other side."""

    first: Tensor
    second: Tensor
    # Multiplies their similarities.
    scale: Tensor


@dataclass
class Outcome:
    """Everything here adds up over micro-batches, so the result cannot depend on how they are dealt out."""

    # Each loss term, summed over whatever `Engine.counts` counts.
    sums: dict[str, Tensor]
    # Ratios to log, such as accuracy, as (numerator, denominator).
    measures: dict[str, tuple[Tensor, Tensor | int]] = field(default_factory=dict)
    # Sums for running averages, handed to `Engine.absorb` once per step.
    statistics: dict[str, Tensor] = field(default_factory=dict)
    # Contrastive terms, whose sums the core computes. Their count is the number of pairs.
    pairs: dict[str, Pairs] = field(default_factory=dict)


@dataclass(frozen=True)
class WeightFile:
    # The recipe key that names the file, for messages.
    key: str
    path: Path
    # Prefixes of the model's names that this file must supply in full. None is whatever it has.
    covers: tuple[str, ...] | None
    # Gives the file's tensors the model's names, and leaves out those that are of no use.
    convert: Callable[[Mapping[str, StoredTensor]], dict[str, StoredTensor]]


@dataclass(frozen=True)
class Origins:
    """What a new run's assets may be made from."""

    datasets: Sequence[Dataset]
    # The assets of the run that `init.weights` names.
    inherited: Path | None
    # Gives the tensors of a run, checkpoint, export or weights file, and its assets if it has any.
    open_model: Callable[[Path], tuple[dict[str, StoredTensor], Path | None]]
    # For `ds-train plan`, which builds on the meta device: frozen weights may be left out.
    shapes_only: bool = False


def own_asset(assets: Path, name: str, task: str) -> Path:
    """A file that every model of this task has."""
    if not (assets / name).is_file():
        raise UserError(f"{assets.parent}: is not a {task} model")
    return assets / name


class Team(Protocol):
    """The ranks, for work that reads no dataset."""

    def collect(
        self,
        label: str,
        function: Callable[[Work], Result],
        work: Sequence[Work],
        consume: Callable[[Iterator[Result]], Summary],
    ) -> Summary:
        """Apply `function` to each item on some rank. One rank consumes the results as they come."""

    def once(self, action: Callable[[], Result]) -> Result:
        """Run on one rank, such as to write a file."""


class Evaluation(Protocol):
    """One pass over a dataset, shared between ranks."""

    dataset: Dataset
    team: Team
    # Whether a training run is waiting for it.
    in_training: bool

    def losses(self) -> dict[str, float]:
        """Each loss term, their weighted total and each measure, over all samples."""

    def map(
        self, function: Callable[[Batch], Result], rows: Sequence[int], context: Context | None = None
    ) -> list[tuple[list[int], Result]]:
        """Apply `function` to each micro-batch of `rows` once. Returns its decoded rows and its result.

        A `context` replaces the usual one, and each of its epochs has other random draws.
        """

    def over(self, path: Location | str) -> "Evaluation":
        """A pass over another dataset."""


# Starts a pass over a dataset, by default the run's first validation set.
OpenData = Callable[[Location | str | None], Evaluation]


class Batcher(ABC):
    """Turns samples into micro-batches, in loader workers."""

    @abstractmethod
    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        """Decode and augment one sample, or raise BadSample."""

    @abstractmethod
    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        """Stack prepared samples, and make per-batch choices such as negatives."""

    def counts(self, batch: Batch) -> dict[str, float]:
        return {}


class Cacher(Batcher):
    """Computes once, for `ds-train cache`, what a frozen network would compute in every epoch."""

    # For the cache's manifest: all that its records depend on, besides the dataset.
    attributes: dict[str, Any]

    @abstractmethod
    def records(self, batch: Batch) -> list[Record]:
        """One for each sample."""


class Engine(Batcher, Generic[TaskRecipe]):
    # The keys of `ds-train predict`.
    predict_options: ClassVar[type[Section]] = Section

    def __init__(self, recipe: TaskRecipe, assets: Path) -> None:
        self.recipe, self.assets = recipe, assets

    @classmethod
    def write_assets(cls, recipe: TaskRecipe, origins: Origins, folder: Path) -> None:
        """Save what the model needs besides weights, such as a tokenizer. Called once, when a run starts."""

    # The model

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Build the model as in plain PyTorch. Its random first values follow `run.seed`."""

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Change, in place, the first value of a parameter that no file supplies.

        Args:
            tensor: The whole parameter in fp32, as the model's own code set it.
            generator: Seeded by `run.seed` and the parameter's name.
        """

    def fresh_value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """It depends on the seed and the name alone."""
        return seeded(self.initialize, name, shape, self.recipe.run.seed, "weights")

    def fresh_tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """The same, to stand beside a file's tensors."""
        return in_memory(self.fresh_value(name, shape).numpy())

    def pretrained(self) -> list[WeightFile]:
        return []

    def adapt(self, tensors: dict[str, StoredTensor], read: Reader) -> dict[str, StoredTensor]:
        """Add to the weights that a new run starts from, such as a branch that begins as a copy."""
        return tensors

    def parameter_group(self, name: str) -> ParameterGroup:
        return ParameterGroup("model")

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        """Return the modules to recompute or compile one at a time.

        By default those are what the model's own `blocks()` returns. Given none, the core takes a
        transformers model's layers, or else the model's repeated modules.
        """
        own = getattr(model, "blocks", None)
        return own() if inspect.ismethod(own) else []

    def frozen(self) -> Iterable[Frozen]:
        """The networks that it keeps outside the model."""
        return []

    # The data, beside a Batcher's methods

    def check_dataset(self, dataset: Dataset) -> None:
        """Raise UserError if this task cannot use the dataset."""

    def start_training(self, datasets: Sequence[Dataset]) -> None:
        """Meet the training data, for samples that are made of several rows."""

    def cacher(self, dataset: Dataset, crops: int) -> Cacher:
        raise UserError(f"this {self.recipe.task} recipe has no frozen part, so there is nothing to cache")

    # The objective

    @abstractmethod
    def weights(self, context: Context) -> dict[str, float]:
        """The weight of each loss term that this kind of batch has."""

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """What each term's sum will be divided by, known before the forward pass."""

    @abstractmethod
    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Call `model` once, and reach parameters only that way: under ZeRO-3 they are empty outside it.

        Within a step, every call must run the same modules in the same order, whatever the batch holds.
        """

    def negatives_span_step(self, context: Context) -> bool:
        """Whether contrastive terms take their negatives from the whole step, and not the micro-batch."""
        return False

    def pairs(self, model: Callable[..., Any], batch: Batch) -> dict[str, Pairs]:
        """Those of `losses`, with the same random draws. Override it to leave out the other terms' work."""
        return self.losses(model, batch).pairs

    def absorb(self, model: nn.Module, statistics: dict[str, Tensor]) -> None:
        """Update buffers from the whole step's statistics."""

    # Using the model. It is whole here, and ranks need not keep in step.

    def evaluate(self, model: nn.Module, evaluation: Evaluation) -> dict[str, float]:
        return evaluation.losses()

    def preview(self, model: nn.Module, evaluation: Evaluation, count: int) -> np.ndarray | None:
        """A uint8 picture of what the model makes of `count` samples."""
        return None

    def predict(
        self, model: nn.Module, options: Any, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Results to print, one JSON line each."""
        raise UserError(f"the {self.recipe.task} task makes no predictions")
