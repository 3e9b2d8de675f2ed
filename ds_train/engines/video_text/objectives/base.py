"""What every objective does."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from data_tools.reader import Sample
from ds_train.engines.video_text.config import VideoTextRecipe
from ds_train.engines.video_text.texts import Texts
from ds_train.task import Batch, Context, Outcome


class Objective(ABC):
    """The text side of a micro-batch. Its methods are those of `Engine`, which calls them for each objective.

    Attributes:
        term: The name of its loss term.
        fills_masks: Whether it needs the MLM head in either variant of the model.
        matches: Whether it scores pairs of a video and a text.
    """

    term: ClassVar[str]
    fills_masks: ClassVar[bool] = False
    matches: ClassVar[bool] = False

    def __init__(self, recipe: VideoTextRecipe, texts: Texts) -> None:
        self.recipe = recipe
        self.texts = texts

    @abstractmethod
    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        """Tokenize a sample's text, and find its labels."""

    @abstractmethod
    def collate(self, examples: list[Any], rng: np.random.Generator) -> Batch:
        """Stack what `prepare` gave into the `texts` of `VideoText.read`, with their labels."""

    def weights(self) -> dict[str, float]:
        """Name the loss terms, each with its weight."""
        return {self.term: 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count what each loss term sums over. By default those are the known labels."""
        return {self.term: int((batch["mlm_labels"] >= 0).sum())}

    @abstractmethod
    def losses(self, outputs: dict[str, Tensor], batch: Batch) -> Outcome:
        """Sum the losses of what `VideoText.read` gave, and measure its accuracies."""
