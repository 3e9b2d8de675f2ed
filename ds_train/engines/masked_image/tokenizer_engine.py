"""Train the tokenizer: reconstruction and commitment losses, with a moving-average codebook."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from data_tools.reader import Dataset, Sample
from ds_train.engines.masked_image import (
    assets,
    codebook,
    convert_weights,
    crops,
    quality,
    token_cache,
    tokenizer,
)
from ds_train.engines.masked_image.config import MaskedImageRecipe, PredictOptions
from ds_train.engines.masked_image.scales import Scales
from ds_train.engines.masked_image.tokenizer import Vqvae, to_images, to_pixels
from ds_train.task import (
    Batch,
    Context,
    Engine,
    Evaluation,
    Origins,
    Outcome,
    ParameterGroup,
    WeightFile,
)
from ds_train.toolkit.previews import preview_sheet


class TokenizerEngine(Engine[MaskedImageRecipe]):
    predict_options = PredictOptions

    def __init__(self, recipe: MaskedImageRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        self.sizes, self.scales = assets.read_sizes(folder), Scales(recipe.inputs.sides)

    @classmethod
    def write_assets(cls, recipe: MaskedImageRecipe, origins: Origins, folder: Path) -> None:
        sizes = assets.read_sizes(origins.inherited) if origins.inherited else recipe.tokenizer.sizes
        assets.describe(folder, sizes, recipe.inputs)

    def build_model(self) -> Vqvae:
        return Vqvae(self.sizes, self.scales)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        tokenizer.initialize(name, tensor, generator)

    def pretrained(self) -> list[WeightFile]:
        path = self.recipe.model.weights
        return [WeightFile("model.weights", path, ("",), convert_weights.from_vqvae)] if path else []

    def parameter_group(self, name: str) -> ParameterGroup:
        return ParameterGroup("tokenizer", decay="bias" not in name and "norm" not in name)

    def check_dataset(self, dataset: Dataset) -> None:
        if token_cache.is_cache(dataset):
            raise UserError(
                f"{dataset.path}: is a token cache, and a tokenizer needs the pictures themselves"
            )
        crops.check_pictures(dataset)

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Tensor:
        return crops.crop(sample, self.recipe.inputs, rng.random(2), context.training)

    def collate(self, examples: list[Tensor], rng: np.random.Generator, context: Context) -> Batch:
        return {"pixels": torch.stack(examples)}

    def weights(self, context: Context) -> dict[str, float]:
        return {"reconstruction": 1.0, "commitment": self.recipe.tokenizer.commitment, "refinement": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        return dict.fromkeys(("reconstruction", "commitment", "refinement"), len(batch["pixels"]))

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        images = to_images(batch["pixels"])
        reconstruction, latent, stages = model(images)
        # One distance with two gradients: commitment moves the encoder, and refinement the refiners.
        quantised = torch.stack([stage.latent for stage in stages])
        sums = {
            "reconstruction": (reconstruction - images).square().mean() * len(images),
            "commitment": (quantised.detach() - latent).square().mean() * len(images),
            "refinement": (quantised - latent.detach()).square().mean() * len(images),
        }
        statistics = codebook.statistics(stages, self.sizes.codes, self.recipe.train.micro_batches)
        return Outcome(sums, statistics=statistics)

    def absorb(self, model: Any, statistics: dict[str, Tensor]) -> None:
        codebook.update(model.quantizer, statistics, self.recipe.tokenizer)

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        metrics, usage = evaluation.losses(), model.quantizer.usage
        if error := metrics.get("loss/reconstruction"):
            metrics["psnr"] = 10 * math.log10(4 / error)
        metrics["code_perplexity"] = float(torch.special.entr(usage / usage.sum()).sum().exp())
        rows = quality.reference_rows(self.recipe.quality, evaluation)
        if not rows or not (features := quality.open_features(self.recipe.quality, usage.device)):
            return metrics
        parts = evaluation.map(lambda batch: list(map(features, self._pair(model, batch).values())), rows)
        real, reconstructed = zip(*(pair for _, pair in parts), strict=True)
        return metrics | features.compare(real, reconstructed)

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        def pictures(batch: Batch) -> Batch:
            return {name: pixels.cpu().numpy() for name, pixels in self._pair(model, batch).items()}

        return preview_sheet(evaluation.map(pictures, evaluation.dataset.spread(count)))

    def _pair(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        return {
            "original": batch["pixels"],
            "reconstruction": to_pixels(model(to_images(batch["pixels"]))[0]),
        }

    def predict(self, *_: Any) -> Iterable[dict[str, Any]]:
        raise UserError(
            "this is a tokenizer, which cannot sample; train a generator with it as tokenizer.weights"
        )
