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
from ds_train.engines.masked_image import assets, convert_weights, data, metrics, token_cache
from ds_train.engines.masked_image.config import MaskedImageRecipe, PredictOptions
from ds_train.engines.masked_image.losses import tokenizer_losses
from ds_train.engines.masked_image.networks.quantizer import codebook_statistics
from ds_train.engines.masked_image.networks.vqvae import Vqvae, initialize_vqvae
from ds_train.engines.masked_image.scales import Scales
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
    """Trains the VQVAE that turns images into tokens for a generator."""

    predict_options = PredictOptions

    def __init__(self, recipe: MaskedImageRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        self.sizes = assets.tokenizer_sizes(folder)

    @classmethod
    def write_assets(cls, recipe: MaskedImageRecipe, origins: Origins, folder: Path) -> None:
        """Save the tokenizer's sizes, which are those of `init.weights` if that is set."""
        sizes = assets.tokenizer_sizes(origins.inherited) if origins.inherited else recipe.tokenizer.sizes
        assets.write_description(folder, sizes, recipe.inputs)

    def build_model(self) -> Vqvae:
        """Build the VQVAE."""
        return Vqvae(self.sizes, Scales(self.recipe.inputs.sides))

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Give a parameter its first values."""
        initialize_vqvae(name, tensor, generator)

    def pretrained(self) -> list[WeightFile]:
        """Name the published weights in `model.weights`, if that is set."""
        path = self.recipe.model.weights
        return [WeightFile("model.weights", path, ("",), convert_weights.from_vqvae)] if path else []

    def parameter_group(self, name: str) -> ParameterGroup:
        """Put every parameter in one group, and spare biases and norms from weight decay."""
        return ParameterGroup("tokenizer", decay="bias" not in name and "norm" not in name)

    def check_dataset(self, dataset: Dataset) -> None:
        """Refuse a dataset that is not made of still images."""
        if token_cache.is_cache(dataset):
            raise UserError(
                f"{dataset.path}: is a token cache, and a tokenizer needs the pictures themselves"
            )
        data.check_images(dataset)

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Tensor:
        """Load one crop as uint8 [size, size, 3]."""
        inputs = self.recipe.inputs
        return data.load_crop(sample, inputs, data.crop_draw(rng, inputs), training=context.training)

    def collate(self, examples: list[Tensor], rng: np.random.Generator, context: Context) -> Batch:
        """Stack the crops as "pixels"."""
        return {"pixels": torch.stack(examples)}

    def weights(self, context: Context) -> dict[str, float]:
        """Return the weights of the three loss terms."""
        return {"reconstruction": 1.0, "commitment": self.recipe.tokenizer.commitment, "refinement": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count images, for each term."""
        return dict.fromkeys(("reconstruction", "commitment", "refinement"), len(batch["pixels"]))

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Reconstruct a micro-batch, and return its losses and its sums for the codebook."""
        images = data.to_images(batch["pixels"])
        reconstruction, latent, stages = model(images)
        sums = tokenizer_losses(images, reconstruction, latent, stages)
        statistics = codebook_statistics(stages, self.sizes.codes, self.recipe.train.micro_batches)
        return Outcome(sums, statistics=statistics)

    def absorb(self, model: Any, statistics: dict[str, Tensor]) -> None:
        """Update the codebook from the whole step's sums."""
        model.quantizer.update_codebook(statistics, self.recipe.tokenizer)

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        """Report the losses, PSNR and the use of codes, and compare images with their reconstructions."""
        results = evaluation.losses()
        if results.get("loss/reconstruction"):
            results["psnr"] = 10 * math.log10(4 / results["loss/reconstruction"])  # Images span 2.
        usage = model.quantizer.usage
        results["code_perplexity"] = float(torch.special.entr(usage / usage.sum()).sum().exp())
        rows = metrics.reference_rows(self.recipe.quality, evaluation)
        extractor = metrics.open_extractor(self.recipe.quality, usage.device) if rows else None
        if not extractor:
            return results
        features = evaluation.map(
            lambda batch: list(map(extractor, self._reconstruct(model, batch).values())), rows
        )
        real, reconstructed = zip(*(pair for _, pair in features), strict=True)
        return results | extractor.compare(real, reconstructed)

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        """Draw validation images above their reconstructions."""

        def images(batch: Batch) -> Batch:
            return {name: pixels.cpu().numpy() for name, pixels in self._reconstruct(model, batch).items()}

        return preview_sheet(evaluation.map(images, evaluation.dataset.spread(count)))

    def _reconstruct(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return a batch's uint8 images and their reconstructions, by caption."""
        return {
            "original": batch["pixels"],
            "reconstruction": data.to_pixels(model(data.to_images(batch["pixels"]))[0]),
        }

    def predict(self, *_: Any) -> Iterable[dict[str, Any]]:
        """Refuse, since only a generator can sample."""
        raise UserError(
            "this is a tokenizer, which cannot sample; train a generator with it as tokenizer.weights"
        )
