"""The polygon engine: write the corners of a tile's buildings or roads, and join them into shapes."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from data_tools.reader import Dataset, Sample
from ds_train.engines.polygon import coco, convert_weights, data, losses, metrics
from ds_train.engines.polygon.assets import ENCODER_KEY, Sizes, write_sizes
from ds_train.engines.polygon.config import PolygonRecipe, PredictOptions
from ds_train.engines.polygon.initialization import initialize, make_smooth
from ds_train.engines.polygon.model import Output, PolygonNet
from ds_train.engines.polygon.predict import predict_tiles, write_tiles
from ds_train.engines.polygon.previews import tile_previews
from ds_train.engines.polygon.sequences import Coding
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
from ds_train.toolkit.coco_scores import mask_precision
from ds_train.toolkit.outputs import output_folder
from ds_train.toolkit.previews import preview_sheet
from ds_train.toolkit.weight_files import pretrained_weights

# The sum and the count of each loss term and measure.
Ratios = dict[str, tuple[float, float]]


class _Scored(NamedTuple):
    """What evaluation keeps of one micro-batch. It has a prediction and metrics for each tile."""

    ratios: Ratios
    predictions: list[data.Prediction]
    metrics: list[dict[str, list[float]]]


class PolygonEngine(Engine[PolygonRecipe]):
    """Trains a model to predict the corners of buildings or roads, and the order that joins them."""

    predict_options = PredictOptions

    def __init__(self, recipe: PolygonRecipe, assets: Path) -> None:
        super().__init__(recipe, assets)
        self.sizes = Sizes.read(assets)
        self.coding = Coding(recipe.inputs.size, self.sizes.slots, has_lines=recipe.inputs.shapes == "lines")
        self.noun = "roads" if self.coding.has_lines else "buildings"

    @classmethod
    def write_assets(cls, recipe: PolygonRecipe, origins: Origins, folder: Path) -> None:
        """Save the encoder's sizes and the number of slots."""
        write_sizes(recipe, origins, folder)

    def build_model(self) -> PolygonNet:
        """Build the encoder, the decoder and the scorers."""
        return PolygonNet(self.recipe.model, self.sizes.encoder, self.coding)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Give a parameter its first values."""
        initialize(name, tensor, generator)
        if self.recipe.model.smooth_start:
            make_smooth(name, tensor)

    def pretrained(self) -> list[WeightFile]:
        """Name a published checkpoint of the whole model, or else a pretrained ViT for the encoder."""
        model = self.recipe.model
        if model.weights:
            return [WeightFile("model.weights", model.weights, ("",), convert_weights.from_pix2poly)]
        if not model.encoder.pretrained:
            return []
        convert = partial(convert_weights.from_vit, grid=self.coding.size // self.sizes.encoder["patch_size"])
        path = pretrained_weights(ENCODER_KEY, model.encoder.pretrained)
        return [WeightFile(ENCODER_KEY, path, ("encoder.",), convert)]

    def parameter_group(self, name: str) -> ParameterGroup:
        """Give the encoder its own learning rate, and hold the scorers still while matching is off."""
        if name.startswith("encoder."):
            return ParameterGroup("encoder", self.recipe.model.encoder.lr_scale)
        if name.startswith("decoder."):
            return ParameterGroup("decoder")
        return ParameterGroup("scorers", terms=("matching",))

    def check_dataset(self, dataset: Dataset) -> None:
        """Refuse a dataset without outlines, or with polygons where the model writes lines or the reverse."""
        if "instances" not in dataset.manifest.fields:
            raise UserError(
                f"{dataset.path}: has no outlines; pack it with `ds-shard pack coco` or `pack rasters`"
            )
        stored = dataset.manifest.attributes.get("shapes", "polygons")
        if stored != self.recipe.inputs.shapes:
            raise UserError(
                f"{dataset.path}: holds {stored}, but inputs.shapes is {self.recipe.inputs.shapes}. "
                "Roads are packed with `ds-shard pack rasters --roads`, and train with polygon/roads"
            )

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> data.Example:
        """Load one tile, with augmentation in training."""
        return data.load_example(sample, self.recipe.inputs, self.coding, rng if context.training else None)

    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        """Stack the tiles and their targets."""
        return data.stack(examples)

    def weights(self, context: Context) -> dict[str, float]:
        """Return the two losses' weights. Training leaves matching out until `matching_from_epoch`."""
        objective = self.recipe.objective
        is_waiting = context.training and context.epoch < objective.matching_from_epoch
        return {"tokens": objective.tokens, "matching": 0.0 if is_waiting else objective.matching}

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count the tokens that are not padding, and the tiles for the matching loss."""
        return {
            "tokens": int((batch["tokens"][:, 1:] != self.coding.pad).sum()),
            "matching": len(batch["tokens"]),
        }

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Compute both losses and their accuracies, with teacher forcing."""
        return self._outcome(model(batch["pixels"], batch["tokens"]), batch)

    def _outcome(self, output: Output, batch: Batch) -> Outcome:
        """Compare the model's output with a batch's targets."""
        targets = batch["tokens"][:, 1:]
        successors = batch["successors"]
        objective = self.recipe.objective
        matching = losses.log_matching(output.scores, output.dustbin, objective.sinkhorn_rounds)
        is_token = targets != self.coding.pad
        is_corner = targets[:, 1::2] < self.coding.size
        token_losses = losses.token_loss(output.logits, targets, self.coding.size, objective.spread)
        sums = {
            "tokens": (token_losses * is_token).sum(),
            "matching": losses.matching_loss(matching, successors).sum(),
        }
        measures = {
            "token_accuracy": (((output.logits.argmax(dim=-1) == targets) & is_token).sum(), is_token.sum()),
            "successor_accuracy": (
                ((matching.argmax(dim=-1) == successors) & is_corner).sum(),
                is_corner.sum(),
            ),
            f"dropped_{self.noun}": (
                batch["dropped"].sum(),
                sum(len(tile.instances) for tile in batch["tiles"]),
            ),
        }
        return Outcome(sums, measures, {"moments": output.moments})

    def absorb(self, model: Any, statistics: dict[str, Tensor]) -> None:
        """Update the scorers' BatchNorm statistics from the whole step's moments."""
        for scorer, moments in zip(model.scorers, statistics["moments"], strict=True):
            scorer.absorb(moments)

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        """Report the losses and score the predicted shapes, from one pass of the encoder over each tile."""
        inference = self.recipe.inference
        has_lines = self.coding.has_lines
        measure = metrics.road_metrics if has_lines else metrics.tile_metrics

        def score(batch: Batch) -> _Scored:
            output = model(batch["pixels"], batch["tokens"])
            outcome = self._outcome(output, batch)
            counts = self.counts(batch)
            ratios = {f"loss/{term}": (total, counts[term]) for term, total in outcome.sums.items()}
            predictions = predict_tiles(model, output.features, batch["tiles"], inference.min_area)
            return _Scored(
                {
                    name: (float(total), float(count))
                    for name, (total, count) in (ratios | outcome.measures).items()
                },
                predictions,
                [
                    measure(predicted, true, tile.size, as_original=inference.definitions == "original")
                    for tile, predicted, true in predictions
                ],
            )

        batches = [scored for _, scored in evaluation.map(score, range(len(evaluation.dataset)))]
        results = self._mean_losses([scored.ratios for scored in batches])
        # The original's IoU has no value until something is predicted, but the best checkpoint needs one.
        results["topology/iou" if has_lines else "iou"] = 0.0
        results |= metrics.dataset_metrics(values for scored in batches for values in scored.metrics)
        if has_lines:
            return results
        predictions = [prediction for scored in batches for prediction in scored.predictions]
        return results | mask_precision(*coco.truth_and_results(predictions))

    def _mean_losses(self, batches: list[Ratios]) -> dict[str, float]:
        """Turn the micro-batches' sums and counts into means, after the weighted total of the losses."""
        if not batches:
            return {}
        means = {}
        for name in batches[0]:
            totals, counts = zip(*(ratios[name] for ratios in batches), strict=True)
            if any(counts):
                means[name] = math.fsum(totals) / sum(counts)
        weights = self.weights(Context(training=False, group="stills"))
        return {"loss": sum(weight * means[f"loss/{term}"] for term, weight in weights.items())} | means

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        """Draw the true and the predicted shapes of the first tiles."""

        def draw(batch: Batch) -> Batch:
            return tile_previews(self._predict_batch(model, batch), batch["pixels"].cpu().numpy())

        return preview_sheet(evaluation.map(draw, range(len(evaluation.dataset))[:count]))

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Write GeoJSON for each raster in `options.raster`, or else the shapes of a dataset's tiles."""
        out = options.out or Path(self.noun)
        with output_folder(out, ".buildings", options.overwrite, team) as scratch:
            if options.raster:
                # Only now, as they load GDAL.
                from data_tools.geo import rasters
                from ds_train.engines.polygon.raster_mapper import RasterMapper

                mapper = RasterMapper(model, options, self.recipe.inference.min_area)
                return [
                    {
                        "raster": str(path),
                        self.noun: mapper.map_raster(path, scratch / name, team),
                        "geojson": f"{out / name}.geojson",
                    }
                    for name, path in rasters.files_in(options.raster).items()
                ]
            evaluation = open_data(options.data)
            parts = evaluation.map(partial(self._predict_batch, model), range(len(evaluation.dataset)))
            predictions = [prediction for _, part in parts for prediction in part]
            team.once(partial(write_tiles, predictions, self.coding, scratch))
            count = sum(len(prediction.predicted) for prediction in predictions)
            return [{"out": str(out), "images": len(predictions), self.noun: count}]

    def _predict_batch(self, model: PolygonNet, batch: Batch) -> list[data.Prediction]:
        features = model.encode(batch["pixels"])
        return predict_tiles(model, features, batch["tiles"], self.recipe.inference.min_area)


ENGINE = PolygonEngine
