"""The interface between a task and the trainer.

A task subclasses `Engine`, and writes six methods: `build_model`, `prepare`, `collate`, `weights`, `counts`
and `losses`. It holds no loop, rank, collective, precision or checkpoint code. It draws random numbers
from the generators it is given, or from the global ones of torch, NumPy and Python, which the trainer seeds.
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
    """Where a sample or micro-batch stands in the run.

    Attributes:
        training: False in evaluation and prediction.
        group: The kind of sample, such as "stills" or "clips". A micro-batch never mixes kinds.
        epoch: The number of epochs done, with its fraction.
        progress: The share of the run that is done, from 0 to 1.
    """

    training: bool
    group: str
    epoch: float = 0.0
    progress: float = 1.0


@dataclass(frozen=True)
class ParameterGroup:
    """The optimizer's settings for some of the parameters.

    Attributes:
        name: Its learning rate is logged as `lr/NAME`.
        lr_scale: Multiplies `optim.lr`.
        decay: Whether `optim.weight_decay` applies.
        terms: The loss terms that train it; none means all. It is not updated in a step that counts none.
    """

    name: str
    lr_scale: float = 1.0
    decay: bool = True
    terms: tuple[str, ...] = ()


class Pairs(NamedTuple):
    """Matching embeddings from a dual encoder, for a contrastive loss.

    Attributes:
        first: [pairs, width], of unit length, with at most one row for each sample.
        second: [pairs, width]. Each row matches the same row of `first`.
        scale: A scalar that multiplies the similarities: the inverse temperature.
        bias: A scalar that is then added to them. With one, the loss is SigLIP's sigmoid loss. Without, it is
            CLIP's softmax loss.
    """

    first: Tensor
    second: Tensor
    scale: Tensor
    bias: Tensor | None = None


@dataclass
class Outcome:
    """What `Engine.losses` returns for one micro-batch.

    Everything in it is a sum, so a step's result does not depend on how its batch was split. Every
    micro-batch must return the same keys.

    Attributes:
        sums: Each loss term as a scalar, summed over whatever `Engine.counts` counts.
        measures: Ratios to log, such as accuracy, each as (numerator, denominator).
        statistics: Sums for running averages. `Engine.absorb` gets the whole step's.
        pairs: Contrastive terms, whose sums the trainer computes. Their count is the number of pairs.
    """

    sums: dict[str, Tensor]
    measures: dict[str, tuple[Tensor, Tensor | int]] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    pairs: dict[str, Pairs] = field(default_factory=dict)


@dataclass(frozen=True)
class WeightFile:
    """A file of pretrained weights, as `Engine.pretrained` names it.

    Attributes:
        key: The recipe's key for the file, for messages.
        path: A safetensors or torch file, or the index of several.
        covers: Prefixes of the model's names that the file must supply in full. None takes whatever it has.
        convert: Gives the file's tensors the model's names, and leaves out those that are of no use.
    """

    key: str
    path: Path
    covers: tuple[str, ...] | None
    convert: Callable[[Mapping[str, StoredTensor]], dict[str, StoredTensor]]


@dataclass(frozen=True)
class Origins:
    """What `Engine.write_assets` may make a new run's assets from.

    Attributes:
        datasets: The training data.
        inherited: The assets of the run or export that `init.weights` names.
        open_model: Opens a run, checkpoint, export or weights file: its tensors, and any assets.
        shapes_only: True for `ds-train plan`, which needs no values, so frozen weights may be left out.
    """

    datasets: Sequence[Dataset]
    inherited: Path | None
    open_model: Callable[[Path], tuple[dict[str, StoredTensor], Path | None]]
    shapes_only: bool = False


def own_asset(assets: Path, name: str, task: str) -> Path:
    """Return the path of an asset that every model of this task has, or raise UserError if it is missing."""
    if not (assets / name).is_file():
        raise UserError(f"{assets.parent}: is not a {task} model")
    return assets / name


class Team(Protocol):
    """The job's ranks, for sharing work that reads no dataset."""

    def collect(
        self,
        label: str,
        function: Callable[[Work], Result],
        work: Sequence[Work],
        consume: Callable[[Iterator[Result]], Summary],
    ) -> Summary:
        """Apply `function` to each item of `work` on some rank, and hand the results to `consume` on one.

        Args:
            label: Names the work in the progress bar.
            consume: Takes the results in order, as they come.

        Returns:
            What `consume` returns, on every rank.
        """

    def once(self, action: Callable[[], Result]) -> Result:
        """Run `action` on one rank, such as to write a file, and return its result on every rank."""


class Evaluation(Protocol):
    """One pass over a dataset, shared between the ranks.

    Attributes:
        dataset: The samples to pass over.
        team: The ranks, for other work.
        in_training: Whether a training job is waiting for the result.
    """

    dataset: Dataset
    team: Team
    in_training: bool

    def losses(self) -> dict[str, float]:
        """Compute each loss term, their weighted total and each measure, over all samples."""

    def map(
        self, function: Callable[[Batch], Result], rows: Sequence[int], context: Context | None = None
    ) -> list[tuple[list[int], Result]]:
        """Load `rows` in micro-batches, and apply `function` to each on some rank.

        Args:
            function: Takes a batch that is on the device. Its result must be picklable.
            context: Replaces that of evaluation. Each of its epochs has other random draws.

        Returns:
            For each micro-batch, the rows that decoded and the function's result, on every rank.
        """

    def over(self, path: Location | str) -> "Evaluation":
        """Start a pass of the same model over another dataset."""


# Starts a pass over a dataset, by default the run's first validation set.
OpenData = Callable[[Location | str | None], Evaluation]


class Batcher(ABC):
    """Turns samples into micro-batches. Its methods run in the loader's worker processes."""

    @abstractmethod
    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        """Decode and augment one sample.

        Args:
            rng: Seeded by the run, the epoch and the sample, whichever rank loads it.

        Returns:
            Anything that `collate` takes.

        Raises:
            BadSample: To leave the sample out. It counts towards `data.max_bad_samples`.
        """

    def frames_needed(
        self, sample: Sample, rng: np.random.Generator, context: Context
    ) -> Sequence[int] | None:
        """Name the frames of a clip that `prepare` will read, so that only those are fetched from a store.

        This runs in the rank, long before `prepare`. Use `sample.frame_count` and `sample.group`, and read
        nothing. A frame that is not named is still fetched when it is read, but slowly.

        Args:
            rng: A generator in the state in which `prepare` will get its own.

        Returns:
            Frame numbers, or None for all of them.
        """
        return None

    @abstractmethod
    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        """Stack prepared samples into a micro-batch, and make its own choices, such as negatives.

        Args:
            examples: What `prepare` returned. There are fewer than the micro-batch's size if some were bad.
            rng: Seeded by the run, the step and the micro-batch.

        Returns:
            A dictionary, whose tensors go to the device however they are nested.
        """

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count what each loss term sums over in this batch."""
        return {}


class Cacher(Batcher):
    """Computes once, for `ds-train cache`, what a frozen network would compute in every epoch.

    Attributes:
        attributes: All that its records depend on besides the dataset. They go in the cache's manifest.
    """

    attributes: dict[str, Any]

    @abstractmethod
    def records(self, batch: Batch) -> list[Record]:
        """Compute the record to store for each sample of a batch."""


class Engine(Batcher, Generic[TaskRecipe]):
    """A task: its model, its batches and its losses.

    Attributes:
        recipe: The run's recipe, with the task's own keys.
        assets: The folder that `write_assets` filled. Every checkpoint and export carries a copy.
        predict_options: A `Section` class with the keys of `ds-train predict`.
    """

    predict_options: ClassVar[type[Section]] = Section

    def __init__(self, recipe: TaskRecipe, assets: Path) -> None:
        self.recipe = recipe
        self.assets = assets

    @classmethod
    def write_assets(cls, recipe: TaskRecipe, origins: Origins, folder: Path) -> None:
        """Save what the model needs besides weights, such as a tokenizer, once as a run starts."""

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
        """Compute what `initialize` makes of an empty parameter with this name and shape."""
        return seeded(self.initialize, name, shape, self.recipe.run.seed, "weights")

    def fresh_tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Give `fresh_value` as a stored tensor, to stand beside a file's in `adapt`."""
        return in_memory(self.fresh_value(name, shape).numpy())

    def pretrained(self) -> list[WeightFile]:
        """Name the files that a new run's weights come from. `init.weights` replaces them all."""
        return []

    def adapt(self, tensors: dict[str, StoredTensor], read: Reader) -> dict[str, StoredTensor]:
        """Change the tensors that a new run starts from, such as to begin a new branch as a copy.

        Args:
            tensors: One file's, by the model's names.
            read: Opens another weights file.
        """
        return tensors

    def parameter_group(self, name: str) -> ParameterGroup:
        """Choose the learning rate and weight decay of the parameter with this name."""
        return ParameterGroup("model")

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        """Return the modules to recompute or compile one at a time.

        By default those are what the model's own `blocks()` returns. Given none, the core takes a
        transformers model's layers, or else the model's repeated modules.
        """
        own = getattr(model, "blocks", None)
        return own() if inspect.ismethod(own) else []

    def frozen(self) -> Iterable[Frozen]:
        """List the frozen networks that the task keeps outside its model, so that `plan` counts them."""
        return []

    # The data, beside `prepare` and `collate`

    def check_dataset(self, dataset: Dataset) -> None:
        """Raise UserError if this task cannot use the dataset."""

    def start_training(self, datasets: Sequence[Dataset]) -> None:
        """Look at the training datasets before the first step, if samples need other rows of them."""

    def training_rows(self, dataset: Dataset) -> Mapping[str, Sequence[int]]:
        """List the rows that training draws, by kind of sample. A sample made of several rows names one."""
        return self.recipe.kinds_in(dataset)

    def rows_with(self, dataset: Dataset, row: int) -> Sequence[int]:
        """List all rows of the sample that `training_rows` names by this one, for `ds-train replay`."""
        return [row]

    def describe(self, sample: Sample) -> str:
        """Write a sample out as the model sees it, for `ds-train show`."""
        raise UserError(f"the {self.recipe.task} task does not describe samples; try `ds-shard preview`")

    def cacher(self, dataset: Dataset, crops: int) -> Cacher:
        """Make what `ds-train cache` runs over this dataset, with so many crops of each image."""
        raise UserError(f"this {self.recipe.task} recipe has no frozen part, so there is nothing to cache")

    # The losses

    @abstractmethod
    def weights(self, context: Context) -> dict[str, float]:
        """Name the loss terms of this kind of batch, with the weight of each in the total loss."""

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """Count what each loss term sums over in this batch, such as its samples or its target tokens.

        A term's sum is divided by its count in the whole global batch.
        """

    @abstractmethod
    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Run the model on a micro-batch, and return the sum of each loss term.

        Args:
            model: Reach its parameters only by calling it: under ZeRO-3 they are empty outside the call.
            batch: From `collate`, on the device.
        """

    def negatives_span_step(self, context: Context) -> bool:
        """Say whether contrastive terms take negatives from the whole step, or the micro-batch."""
        return False

    def pairs(self, model: Callable[..., Any], batch: Batch) -> dict[str, Pairs]:
        """Compute only the `pairs` of `losses`, with the same random draws.

        Negatives from the whole step need this first pass. Override it to leave out the other terms' work.
        """
        return self.losses(model, batch).pairs

    def absorb(self, model: nn.Module, statistics: dict[str, Tensor]) -> None:
        """Update the model's buffers after a step, from its `Outcome.statistics` summed over all ranks."""

    # Using the model. It is whole here, and ranks need not keep in step.

    def evaluate(self, model: nn.Module, evaluation: Evaluation) -> dict[str, float]:
        """Compute the metrics of one validation set. By default they are the losses and measures."""
        return evaluation.losses()

    def preview(self, model: nn.Module, evaluation: Evaluation, count: int) -> np.ndarray | None:
        """Draw what the model makes of `count` samples, as uint8 [height, width, 3]."""
        return None

    def predict(
        self, model: nn.Module, options: Any, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Make the predictions of `ds-train predict`.

        Args:
            options: The command's keys, as an instance of `predict_options`.
            open_data: Starts a pass over a dataset. None means the run's first validation set.
            team: The ranks, for work that reads no dataset.

        Returns:
            The rows to print, one JSON line each.
        """
        raise UserError(f"the {self.recipe.task} task makes no predictions")
