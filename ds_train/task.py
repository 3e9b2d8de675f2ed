"""What an engine tells the core about its task.

An engine holds no loop, rank, collective, precision or checkpoint code. Its randomness comes from the
generators it is given, or from torch's default ones, which the core seeds for each micro-batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from data_tools.reader import Dataset, Sample
from ds_train.config import Recipe, Section
from ds_train.tensors import StoredTensor

TaskRecipe = TypeVar("TaskRecipe", bound=Recipe)
Result = TypeVar("Result")
Batch = dict[str, Any]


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


@dataclass
class Outcome:
    """Everything here adds up over micro-batches, so the result cannot depend on how they are dealt out."""

    # Each loss term, summed over whatever `Engine.counts` counts.
    sums: dict[str, Tensor]
    # Ratios to log, such as accuracy, as (numerator, denominator).
    measures: dict[str, tuple[Tensor, Tensor | int]] = field(default_factory=dict)
    # Sums for running averages, handed to `Engine.absorb` once per step.
    statistics: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class WeightFile:
    # The recipe key that names the file, for messages.
    key: str
    path: Path
    # Prefixes of the model's names that this file must supply in full.
    covers: tuple[str, ...]
    # Gives the file's tensors the model's names, and leaves out those that are of no use.
    convert: Callable[[Mapping[str, StoredTensor]], dict[str, StoredTensor]]


class Evaluation(Protocol):
    """One pass over a dataset, shared between ranks."""

    dataset: Dataset

    def losses(self) -> dict[str, float]:
        """Each loss term, their weighted total and each measure, over all samples."""

    def map(self, function: Callable[[Batch], Result], rows: Sequence[int]) -> list[tuple[list[int], Result]]:
        """Apply `function` to each micro-batch of `rows` once. Returns its decoded rows and its result."""


class Engine(ABC, Generic[TaskRecipe]):
    # The keys of `ds-train predict`.
    predict_options: ClassVar[type[Section]] = Section

    def __init__(self, recipe: TaskRecipe, assets: Path) -> None:
        self.recipe = recipe

    @classmethod
    def write_assets(
        cls, recipe: TaskRecipe, datasets: Sequence[Dataset], folder: Path, inherited: Path | None
    ) -> None:
        """Save what the model needs besides weights, such as a tokenizer. Called once, when a run starts.

        `inherited` holds the assets of the run that `init.weights` names.
        """

    # The model

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The architecture. The core sets every parameter's value afterwards."""

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Fill a parameter that no file supplies."""
        if name.endswith("bias"):
            tensor.zero_()
        elif name.endswith("weight") and tensor.ndim == 1:
            tensor.fill_(1.0)
        else:
            tensor.normal_(0.0, 0.02, generator=generator)

    def pretrained(self) -> list[WeightFile]:
        return []

    def parameter_group(self, name: str) -> ParameterGroup:
        return ParameterGroup("model")

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        """The modules that activation checkpointing recomputes, one at a time."""
        return []

    # The data. `prepare`, `collate` and `counts` run in loader workers.

    def check_dataset(self, dataset: Dataset) -> None:
        """Raise UserError if this task cannot use the dataset."""

    def micro_batch(self, group: str, usual: int) -> int:
        """Samples per micro-batch for this kind of sample."""
        return usual

    @abstractmethod
    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        """Decode and augment one sample, or raise BadSample."""

    @abstractmethod
    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        """Stack prepared samples, and make per-batch choices such as negatives."""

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

    def absorb(self, model: nn.Module, statistics: dict[str, Tensor]) -> None:
        """Update buffers from the whole step's statistics."""

    # Using the model. It is whole here, and ranks need not keep in step.

    def evaluate(self, model: nn.Module, evaluation: Evaluation) -> dict[str, float]:
        return evaluation.losses()

    @abstractmethod
    def predict(
        self, model: nn.Module, options: Any, open_data: Callable[[Path | str], Evaluation]
    ) -> Iterable[dict[str, Any]]:
        """Results to print, one JSON line each."""
