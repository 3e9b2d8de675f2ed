"""The polygon engine: write the corners of a tile's buildings, and join them into outlines."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from data_tools.geo import rasters
from data_tools.reader import Dataset, Sample
from ds_train.engines.polygon import answers, convert_weights, data, losses, metrics, sizes, starts
from ds_train.engines.polygon.config import PolygonRecipe, PredictOptions
from ds_train.engines.polygon.footprints import Mapper
from ds_train.engines.polygon.model import PolygonNet
from ds_train.engines.polygon.sequences import Coding
from ds_train.modeling.hub import pretrained_weights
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
from ds_train.toolkit.outputs import output_folder
from ds_train.toolkit.previews import preview_sheet


class PolygonEngine(Engine[PolygonRecipe]):
    predict_options = PredictOptions

    def __init__(self, recipe: PolygonRecipe, assets: Path) -> None:
        super().__init__(recipe, assets)
        self.sizes = sizes.Sizes.read(assets)
        self.coding = Coding(recipe.inputs.size, self.sizes.slots)

    @classmethod
    def write_assets(cls, recipe: PolygonRecipe, origins: Origins, folder: Path) -> None:
        sizes.write_sizes(recipe, origins, folder)

    def build_model(self) -> PolygonNet:
        return PolygonNet(self.recipe.model, self.sizes.encoder, self.coding)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        starts.initialize(name, tensor, generator)
        if self.recipe.model.smooth_start:
            starts.smoothen(name, tensor)

    def pretrained(self) -> list[WeightFile]:
        model = self.recipe.model
        if model.weights:
            return [WeightFile("model.weights", model.weights, ("",), convert_weights.from_pix2poly)]
        if not model.encoder.pretrained:
            return []
        convert = partial(convert_weights.from_vit, grid=self.coding.size // self.sizes.encoder["patch_size"])
        return [
            WeightFile(
                sizes.KEY, pretrained_weights(sizes.KEY, model.encoder.pretrained), ("encoder.",), convert
            )
        ]

    def parameter_group(self, name: str) -> ParameterGroup:
        if name.startswith("encoder."):
            return ParameterGroup("encoder", self.recipe.model.encoder.lr_scale)
        return (
            ParameterGroup("decoder")
            if name.startswith("decoder.")
            else ParameterGroup("scorers", terms=("matching",))
        )

    def check_dataset(self, dataset: Dataset) -> None:
        if "instances" not in dataset.manifest.fields:
            raise UserError(
                f"{dataset.path}: has no outlines; pack it with `ds-shard pack coco` or `pack rasters`"
            )

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> data.Example:
        return data.load_example(sample, self.recipe.inputs, self.coding, rng if context.training else None)

    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        return data.stack(examples)

    def weights(self, context: Context) -> dict[str, float]:
        objective = self.recipe.objective
        is_waiting = context.training and context.epoch < objective.matching_from_epoch
        return {"tokens": objective.tokens, "matching": 0.0 if is_waiting else objective.matching}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {
            "tokens": int((batch["tokens"][:, 1:] != self.coding.pad).sum()),
            "matching": len(batch["tokens"]),
        }

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        output = model(batch["pixels"], batch["tokens"])
        targets = batch["tokens"][:, 1:]
        successors = batch["successors"]
        objective = self.recipe.objective
        chances = losses.log_matching(output.scores, output.dustbin, objective.sinkhorn_rounds)
        is_real, is_used = targets != self.coding.pad, targets[:, 1::2] < self.coding.size
        sums = {
            "tokens": (
                losses.token_loss(output.logits, targets, self.coding.size, objective.spread) * is_real
            ).sum(),
            "matching": losses.matching_loss(chances, successors).sum(),
        }
        measures = {
            "token_accuracy": (((output.logits.argmax(dim=-1) == targets) & is_real).sum(), is_real.sum()),
            "successor_accuracy": (((chances.argmax(dim=-1) == successors) & is_used).sum(), is_used.sum()),
            "dropped_buildings": (
                batch["dropped"].sum(),
                sum(len(tile.buildings) for tile in batch["tiles"]),
            ),
        }
        return Outcome(sums, measures, {"moments": output.moments})

    def absorb(self, model: Any, statistics: dict[str, Tensor]) -> None:
        for scorer, moments in zip(model.scorers, statistics["moments"], strict=True):
            scorer.absorb(moments)

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        as_original = self.recipe.inference.definitions == "original"

        def score(batch: Batch) -> list[tuple[answers.Answer, dict[str, list[float]]]]:
            found = self._answers(model, batch)
            return [(one, metrics.measures(one.found, one.true, one.tile.size, as_original)) for one in found]

        scored = [pair for _, part in evaluation.map(score, range(len(evaluation.dataset))) for pair in part]
        return evaluation.losses() | answers.summary(
            [one for one, _ in scored], (values for _, values in scored)
        )

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        rows = range(len(evaluation.dataset))[:count]
        return preview_sheet(
            evaluation.map(lambda batch: answers.previews(self._answers(model, batch), batch["pixels"]), rows)
        )

    def _answers(self, model: PolygonNet, batch: Batch) -> list[answers.Answer]:
        return answers.answers(model, self.recipe.inference.min_area, batch)

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        out = options.out
        with output_folder(out, ".buildings", options.overwrite, team) as scratch:
            if options.raster:
                mapper = Mapper(model, options, self.recipe.inference.min_area)
                return [
                    {
                        "raster": str(path),
                        "buildings": mapper.map_raster(path, scratch / name, team),
                        "geojson": f"{out / name}.geojson",
                    }
                    for name, path in rasters.files_in(options.raster).items()
                ]
            evaluation = open_data(options.data)
            parts = evaluation.map(partial(self._answers, model), range(len(evaluation.dataset)))
            truth, results = answers.coco_files([one for _, part in parts for one in part])
            files = {"truth.json": truth, "results.json": results}
            team.once(lambda: [(scratch / name).write_text(json.dumps(one)) for name, one in files.items()])
            return [{"out": str(out), "images": len(truth["images"]), "buildings": len(results)}]


ENGINE = PolygonEngine
