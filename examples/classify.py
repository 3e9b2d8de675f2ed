"""Fine-tune a transformers image classifier from shards. See docs/adding-a-task.md."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForImageClassification as Classifier
from transformers.image_utils import load_image

from data_tools.errors import UserError
from data_tools.reader import Sample
from ds_train import pretrained
from ds_train.config import Recipe, Section
from ds_train.data.transforms import centre_crop, normalize, random_crop
from ds_train.task import Batch, Context, Engine, Origins, Outcome, WeightFile


class ClassifyRecipe(Recipe):
    model: str  # A Hugging Face name, or a folder.
    size: int = 224


class PredictOptions(Section):
    image: Path


class ClassifyEngine(Engine[ClassifyRecipe]):
    predict_options = PredictOptions

    @classmethod
    def write_assets(cls, recipe: ClassifyRecipe, origins: Origins, folder: Path) -> None:
        """Save the model's configuration, with the training data's class names."""
        classes = origins.datasets[0].manifest.attributes.get("classes")
        if not classes:
            raise UserError("data.train has no classes; pack it with `ds-shard pack imagefolder`")
        pretrained.write_config("model", recipe.model, folder, id2label=dict(enumerate(classes)))

    def build_model(self) -> torch.nn.Module:
        return pretrained.blank_model(Classifier, self.assets)

    def pretrained(self) -> list[WeightFile]:
        return [pretrained.weights_for(Classifier, "model", self.recipe.model, self.assets)]

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        """Decode and crop one image, to uint8 [size, size, 3]."""
        size = self.recipe.size
        image = sample.pictures([0], short_side=size if context.training else None)[0]
        pixels = random_crop(image, size, rng.random()) if context.training else centre_crop(image, size)
        return pixels, sample.fields["label"]

    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        pixels, labels = zip(*examples, strict=True)
        return {"pixels": torch.stack(pixels), "labels": torch.tensor(labels)}

    def weights(self, context: Context) -> dict[str, float]:
        return {"class": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"class": len(batch["labels"])}

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Return the cross-entropy as a sum, which the core divides by the whole step's count."""
        labels = batch["labels"]
        logits = model(normalize(batch["pixels"]).movedim(-1, 1)).logits.float()
        total = functional.cross_entropy(logits, labels, reduction="sum")
        correct = (logits.argmax(-1) == labels).sum()
        return Outcome(sums={"class": total}, measures={"accuracy": (correct, len(labels))})

    def predict(self, model: Any, options: PredictOptions, open_data: Any, team: Any) -> Iterator[dict]:
        """Name the likeliest class of one image file."""
        try:
            image = np.array(load_image(str(options.image.resolve(strict=True))))
        except (OSError, ValueError) as error:
            raise UserError(f"{options.image}: cannot be read as an image: {error}") from None
        pixels = normalize(centre_crop(image, self.recipe.size)[None]).movedim(-1, 1).to(model.device)
        probability, label = model(pixels).logits[0].float().softmax(-1).max(-1)
        yield {"class": model.config.id2label[label.item()], "probability": round(probability.item(), 3)}


RECIPE = ClassifyRecipe
ENGINE = ClassifyEngine
