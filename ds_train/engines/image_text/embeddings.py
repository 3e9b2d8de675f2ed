"""Embed many images, texts or classes, for evaluation and `predict`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from data_tools.errors import UserError
from ds_train.engines.image_text.config import ImageTextRecipe
from ds_train.engines.image_text.data import Processor, prompt_for
from ds_train.engines.image_text.model import DualEncoder
from ds_train.task import Batch, Context, Evaluation, Team
from ds_train.toolkit.image_files import read_image

# Loads a sample even if it has nothing to pair its image with.
IMAGES_ONLY = Context(training=False, group="images only")


class Facts(NamedTuple):
    """What a dataset says about one sample."""

    id: Any
    # The same for all samples of one image, such as its five captions in COCO.
    record: int
    caption: str
    class_name: str | None


@dataclass
class Embedder:
    """Shares the work among the ranks in fixed micro-batches. Every rank gets all of [items, width]."""

    model: DualEncoder
    processor: Processor
    recipe: ImageTextRecipe
    team: Team

    def dataset(self, evaluation: Evaluation) -> tuple[list[Facts], Tensor]:
        """Embed the image of each sample that decodes, and say which samples those are."""

        def embed(batch: Batch) -> tuple[list[Facts], np.ndarray]:
            return batch["facts"], self.model.embed_images(batch["images"]).cpu().numpy()

        rows = evaluation.dataset.groups.get("stills", ())
        parts = [part for _, part in evaluation.map(embed, rows, IMAGES_ONLY)]
        if not parts:
            raise UserError(f"{evaluation.dataset.path}: has no image that can be used")
        return [one for facts, _ in parts for one in facts], self._joined([images for _, images in parts])

    def files(self, paths: Sequence[Path]) -> Tensor:
        """Embed image files."""

        def embed(some: Sequence[Path]) -> Tensor:
            return self.model.embed_images(self.processor.images([read_image(path) for path in some]))

        return self._in_batches("Embedding images", embed, paths)

    def texts(self, texts: Sequence[str]) -> Tensor:
        """Embed texts."""

        def embed(some: Sequence[str]) -> Tensor:
            return self.model.embed_texts(self.processor.texts(some))

        return self._in_batches("Embedding texts", embed, texts)

    def classes(self, names: Sequence[str]) -> Tensor:
        """Embed each class as the mean direction of its prompts."""
        templates = self.recipe.inputs.prompts
        prompts = [prompt_for(name, template) for name in names for template in templates]
        return functional.normalize(self.texts(prompts).unflatten(0, (len(names), -1)).mean(1))

    def _in_batches(
        self, label: str, embed: Callable[[Sequence[Any]], Tensor], items: Sequence[Any]
    ) -> Tensor:
        size = self.recipe.eval.micro_batch or self.recipe.train.micro_batch
        batches = [items[start : start + size] for start in range(0, len(items), size)]
        return self._joined(self.team.collect(label, lambda some: embed(some).cpu().numpy(), batches, list))

    def _joined(self, parts: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(self.model.model.device)
