"""Fine-tune a transformers image classifier from shards. See docs/adding-a-task.md."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForImageClassification as Classifier

from data_tools.errors import UserError
from data_tools.reader import Sample
from ds_train import pretrained
from ds_train.config import Recipe
from ds_train.data.transforms import centre_crop, normalize, random_crop
from ds_train.task import Batch, Context, Engine, Origins, Outcome, WeightFile


class ClassifyRecipe(Recipe):
    model: str
    size: int = 224


class ClassifyEngine(Engine[ClassifyRecipe]):
    @classmethod
    def write_assets(cls, recipe: ClassifyRecipe, origins: Origins, folder: Path) -> None:
        if not (classes := origins.datasets[0].manifest.attributes.get("classes")):
            raise UserError("data.train has no classes; pack it with `ds-shard pack imagefolder`")
        pretrained.write_config("model", recipe.model, folder, id2label=dict(enumerate(classes)))

    def build_model(self) -> torch.nn.Module:
        return pretrained.blank_model(Classifier, self.assets)

    def pretrained(self) -> list[WeightFile]:
        return [pretrained.weights_for(Classifier, "model", self.recipe.model, self.assets)]

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        (picture,), size = sample.pictures([0]), self.recipe.size
        pixels = random_crop(picture, size, rng.random()) if context.training else centre_crop(picture, size)
        return pixels, sample.fields["label"]

    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        pixels, labels = zip(*examples, strict=True)
        return {"pixels": torch.stack(pixels), "labels": torch.tensor(labels)}

    def weights(self, context: Context) -> dict[str, float]:
        return {"class": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"class": len(batch["labels"])}

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        logits, labels = model(normalize(batch["pixels"]).movedim(-1, 1)).logits.float(), batch["labels"]
        total = functional.cross_entropy(logits, labels, reduction="sum")
        return Outcome({"class": total}, {"accuracy": ((logits.argmax(-1) == labels).sum(), len(labels))})


RECIPE, ENGINE = ClassifyRecipe, ClassifyEngine
