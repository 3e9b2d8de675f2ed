"""The image-text engine: pull each image and its caption together, against all the others in the step."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from ds_train import pretrained
from ds_train.engines.image_text import assets, data, metrics
from ds_train.engines.image_text.config import ImageTextRecipe, PredictOptions
from ds_train.engines.image_text.embeddings import IMAGES_ONLY, Embedder, Facts
from ds_train.engines.image_text.model import DualEncoder
from ds_train.engines.image_text.predict import predictions
from ds_train.task import (
    Batch,
    Context,
    Engine,
    Evaluation,
    OpenData,
    Origins,
    Outcome,
    ParameterGroup,
    Team,
    WeightFile,
)

# A sample's image as the model takes it, the text to pair it with, and what the dataset says of it.
Example = tuple[data.Inputs, str, Facts]


class ImageTextEngine(Engine[ImageTextRecipe]):
    """Trains a dual encoder. It only embeds pairs: the core finds their negatives, and computes the loss."""

    predict_options = PredictOptions

    @classmethod
    def write_assets(cls, recipe: ImageTextRecipe, origins: Origins, folder: Path) -> None:
        """Save the model's config, tokenizer and image processor."""
        assets.write_model_assets(recipe, origins, folder)

    @cached_property
    def processor(self) -> data.Processor:
        """The model's tokenizer and image processor."""
        return data.Processor(self.assets, self.recipe.inputs.max_tokens)

    # The model

    def build_model(self) -> nn.Module:
        """Build the transformers model, and lock a tower if the recipe says so."""
        model = DualEncoder(pretrained.blank_model(AutoModel, self.assets), self.recipe.objective)
        if self.recipe.lock:
            model.lock(self.recipe.lock)
        return model

    def pretrained(self) -> list[WeightFile]:
        """Name the weights of `model`, unless the run is from scratch."""
        if not self.recipe.model or self.recipe.from_scratch:
            return []
        return [pretrained.weights_for(AutoModel, "model", self.recipe.model, self.assets)]

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Start a new SigLIP's scale and bias as its paper does. transformers leaves both at zero."""
        if name == "model.logit_bias":
            tensor.fill_(self.recipe.objective.bias)
        elif name == "model.logit_scale" and not tensor.any():
            tensor.fill_(math.log(10))

    def parameter_group(self, name: str) -> ParameterGroup:
        """Decay the weights of layers, but no norm, bias or temperature."""
        return ParameterGroup("model", decay=name.endswith("weight") and "norm" not in name.lower())

    # The data

    def check_dataset(self, dataset: Dataset) -> None:
        """Refuse data with no images, or with nothing to say about them."""
        if not self.recipe.kinds_in(dataset):
            raise UserError(f"{dataset.path}: has no still images")
        has_classes = dataset.manifest.attributes.get("classes") and "label" in dataset.manifest.fields
        if "caption" not in dataset.manifest.fields and not has_classes:
            raise UserError(f"{dataset.path}: has neither captions nor named classes")

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Example:
        """Decode an image, and pair it with its caption, or else with a prompt for its class."""
        caption = str(sample.fields.get("caption") or "").strip()
        class_name = data.class_of(sample)
        if not caption and not class_name and context != IMAGES_ONLY:
            raise BadSample("has neither a caption nor a class")
        prompts = self.recipe.inputs.prompts
        text = caption or data.prompt_for(class_name or "", prompts[rng.integers(len(prompts))])

        if context.training:
            min_crop = self.recipe.inputs.min_crop
            (pixels,) = sample.pictures([0], self.processor.short_side(min_crop))
            pixels = data.random_window(pixels, min_crop, rng)
        else:
            (pixels,) = sample.pictures([0])
        facts = Facts(sample.fields.get("id", sample.row), sample.record, caption, class_name)
        return self.processor.images([pixels]), text, facts

    def collate(self, examples: list[Example], rng: np.random.Generator, context: Context) -> Batch:
        """Stack the images, and tokenize the texts."""
        images, texts, facts = zip(*examples, strict=True)
        stacked = {name: torch.cat([image[name] for image in images]) for name in images[0]}
        return {"images": stacked, "texts": self.processor.texts(texts), "facts": facts}

    # The loss

    def weights(self, context: Context) -> dict[str, float]:
        """Name the one loss term."""
        return {"contrastive": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count the pairs."""
        return {"contrastive": len(batch["facts"])}

    def negatives_span_step(self, context: Context) -> bool:
        """Take negatives from the whole global batch. If that is one micro-batch, it needs no first pass."""
        return self.recipe.train.micro_batches > 1

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Hand the core the embedded pairs, and log the inverse temperature."""
        pairs = model(batch["images"], batch["texts"])
        return Outcome(sums={}, measures={"scale": (pairs.scale.detach(), 1)}, pairs={"contrastive": pairs})

    # Using the model

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        """Report the loss and retrieval if samples have captions, and accuracy if they have classes."""
        embedder = Embedder(model, self.processor, self.recipe, evaluation.team)
        facts, images = embedder.dataset(evaluation)
        scores = metrics.zero_shot(embedder, facts, images)
        if any(one.caption for one in facts):
            scores = evaluation.losses() | metrics.retrieval(embedder, facts, images) | scores
        return scores

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Embed, rank or classify."""
        return predictions(Embedder(model, self.processor, self.recipe, team), options, open_data)


ENGINE = ImageTextEngine
