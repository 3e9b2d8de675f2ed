"""Train the generator on a frozen tokenizer's tokens, in either phase, and sample from it."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from data_tools.reader import Dataset, Sample
from ds_train.engines.masked_image import assets, convert_weights, crops, quality, token_cache, transformer
from ds_train.engines.masked_image.classes import Classes, check_labelled
from ds_train.engines.masked_image.config import MaskedImageRecipe, PredictOptions, Sampling
from ds_train.engines.masked_image.losses import token_outcome
from ds_train.engines.masked_image.outputs import Wanted, write_samples
from ds_train.engines.masked_image.sampling import Sampler
from ds_train.engines.masked_image.scales import Scales
from ds_train.engines.masked_image.tokenizer import FrozenTokenizer, to_images, to_pixels
from ds_train.engines.masked_image.transformer import Generator, hidden_flags
from ds_train.frozen import Frozen
from ds_train.task import (
    Batch,
    Cacher,
    Context,
    Engine,
    Evaluation,
    OpenData,
    Origins,
    Outcome,
    ParameterGroup,
    Reader,
    Team,
    WeightFile,
)
from ds_train.tensors.stored import StoredTensor, in_memory
from ds_train.toolkit.previews import preview_sheet

_VALIDATION_RATIO = 0.5
_UNDECAYED = ("bias", "log_sharpness", "start", "positions", "levels")


class Example(NamedTuple):
    # "pixels" or "tokens", and those.
    kind: str
    content: Tensor
    label: int
    # In each scale, the positions with the lowest lots are hidden.
    lots: np.ndarray


class GeneratorEngine(Engine[MaskedImageRecipe]):
    predict_options = PredictOptions

    def __init__(self, recipe: MaskedImageRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        self.is_masked = recipe.objective.phase == "masked"
        self.scales, self.classes = Scales(recipe.inputs.sides), Classes.read(folder)
        self.sizes, self.fingerprint = assets.read_sizes(folder), assets.read_fingerprint(folder)
        self.tokenizer = FrozenTokenizer(folder / assets.WEIGHTS, self.sizes, self.scales)

    @classmethod
    def write_assets(cls, recipe: MaskedImageRecipe, origins: Origins, folder: Path) -> None:
        has_start = recipe.init.weights or recipe.model.weights or origins.shapes_only
        if recipe.objective.phase == "masked" and not has_start:
            raise UserError(
                "the masked phase starts from phase 1: pass init.weights=RUN or model.weights=FILE"
            )
        assets.write_frozen_tokenizer(recipe, origins, folder)
        Classes.choose(recipe, origins).write(folder)

    # The model

    def build_model(self) -> Generator:
        config, sizes = self.recipe.model, self.sizes
        return Generator(config, self.scales, self.classes.count, sizes.codes, sizes.channels, self.is_masked)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        transformer.initialize(self.recipe.model, name, tensor, generator)

    def pretrained(self) -> list[WeightFile]:
        model = self.recipe.model
        convert = partial(convert_weights.from_generator, shared_blocks=model.depth - model.branch_blocks)
        return [WeightFile("model.weights", model.weights, ("",), convert)] if model.weights else []

    def adapt(self, tensors: dict[str, StoredTensor], read: Reader) -> dict[str, StoredTensor]:
        tensors = dict(tensors)
        if self.recipe.model.new_classes and (table := tensors.get("classes.weight")):
            # Every class starts as "no class", so fine-tuning starts from the unconditional model.
            tensors["classes.weight"] = in_memory(table.whole()[-1:].repeat(self.classes.count + 1, axis=0))
        if self.is_masked and "mask_vector" not in tensors:
            copied = [name for name in tensors if name.startswith("next_scale.")]
            tensors |= {name.replace("next_scale.", "masked."): tensors[name] for name in copied}
            tensors["mask_vector"] = self.fresh_tensor("mask_vector", (self.recipe.model.width,))
        return tensors

    def parameter_group(self, name: str) -> ParameterGroup:
        return ParameterGroup("generator", decay=not name.endswith(_UNDECAYED))

    def frozen(self) -> Iterable[Frozen]:
        return self.tokenizer.parts.values()

    # The data

    def check_dataset(self, dataset: Dataset) -> None:
        if token_cache.is_cache(dataset):
            token_cache.check(dataset, self.recipe.inputs, self.fingerprint)
        else:
            crops.check_pictures(dataset)
        self.classes.check(dataset)

    def cacher(self, dataset: Dataset, count: int) -> Cacher:
        if token_cache.is_cache(dataset):
            raise UserError(f"{dataset.path}: is a token cache already")
        crops.check_pictures(dataset)
        check_labelled(dataset)
        return token_cache.TokenCacher(dataset, self.tokenizer, self.fingerprint, self.recipe.inputs, count)

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Example:
        kind, read = (
            ("tokens", token_cache.read) if token_cache.is_cache(sample.dataset) else ("pixels", crops.crop)
        )
        content = read(sample, self.recipe.inputs, rng.random(2), context.training)
        label = self.classes.row_of(sample)
        if context.training and rng.random() < self.recipe.objective.label_dropout:
            label = self.classes.count
        return Example(kind, content, label, rng.random(self.scales.length * self.is_masked))

    def collate(self, examples: list[Example], rng: np.random.Generator, context: Context) -> Batch:
        batch: Batch = {
            examples[0].kind: torch.stack([example.content for example in examples]),
            "labels": torch.tensor([example.label for example in examples]),
            "predicted": self.scales.sizes,
            "training": context.training,
        }
        if not self.is_masked:
            return batch
        counts = self.scales.hidden_counts(1 - rng.random() if context.training else _VALIDATION_RATIO)
        lots = np.stack([example.lots for example in examples])
        hidden = [
            span.start + lots[:, span].argsort()[:, :count]
            for span, count in zip(self.scales.spans, counts, strict=True)
        ]
        return batch | {"hidden": torch.from_numpy(np.sort(np.hstack(hidden))), "predicted": counts}

    # The objective

    def weights(self, context: Context) -> dict[str, float]:
        return {"tokens": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        """Images and not tokens, so that every mask ratio weighs the same."""
        return {"tokens": len(batch["labels"])}

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        tokens, hidden = self.tokens_of(batch), batch.get("hidden")
        logits = self.logits(model, batch["labels"], tokens, hidden)
        return self.score(logits, tokens if hidden is None else tokens.gather(1, hidden), batch)

    def tokens_of(self, batch: Batch) -> Tensor:
        return batch["tokens"] if "tokens" in batch else self.tokenizer.encode(to_images(batch["pixels"]))

    def logits(
        self, model: Callable[..., Any], labels: Tensor, tokens: Tensor, hidden: Tensor | None
    ) -> Tensor:
        quantizer = self.tokenizer.quantizer(tokens.device)
        if hidden is None:
            return model(labels, quantizer.coarser_inputs(tokens))
        left_out = hidden_flags(hidden, self.scales.length) if self.recipe.model.seal_hidden else None
        return model(labels, quantizer.coarser_inputs(tokens), quantizer.own_inputs(tokens, left_out), hidden)

    def score(self, logits: Tensor, targets: Tensor, batch: Batch) -> Outcome:
        """Validation is neither weighted nor smoothed."""
        objective, counts, weighting, smoothing = self.recipe.objective, batch["predicted"], "tokens", 0.0
        if batch["training"]:
            weighting = objective.scale_weights or ("tokens" if self.is_masked else "log-normal")
            smoothing = objective.label_smoothing
        outcome = token_outcome(logits, targets, counts, self.scales.weights(weighting, counts), smoothing)
        if self.is_masked:
            outcome.measures["mask_ratio"] = (
                torch.tensor(targets.numel()),
                len(targets) * (self.scales.length - 1),
            )
        return outcome

    # Using the model

    def painter(self, model: Generator, config: Sampling) -> Callable[[Wanted], Tensor]:
        """Makes uint8 pictures of the classes and numbers that it is given."""
        quantizer = self.tokenizer.quantizer(model.start.device)
        sampler = Sampler(model, quantizer, config, self.recipe.model.seal_hidden)
        return lambda wanted: to_pixels(self.tokenizer.decode(sampler(wanted)))

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        """Each real picture is matched by one sample of its class."""
        metrics = dict(sorted(evaluation.losses().items(), key=lambda item: "scale_" in item[0]))
        rows = quality.reference_rows(self.recipe.quality, evaluation)
        if not rows or not (features := quality.open_features(self.recipe.quality, model.start.device)):
            return metrics
        paint, size = self.painter(model, self.recipe.sampling), self.recipe.sampling.batch
        parts = evaluation.map(lambda batch: (features(batch["pixels"]), batch["labels"].tolist()), rows)
        shares = Counter(label for _, (_, labels) in parts for label in labels)
        wanted = [(label, number) for label, count in sorted(shares.items()) for number in range(count)]
        return metrics | evaluation.team.collect(
            "Sampling",
            lambda some: features(paint(some)),
            [wanted[at : at + size] for at in range(0, len(wanted), size)],
            partial(features.compare, [real for _, (real, _) in parts]),
        )

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        return preview_sheet(evaluation.map(partial(self._pictures, model), evaluation.dataset.spread(count)))

    def _pictures(self, model: Generator, batch: Batch) -> Batch:
        """Predictions are the likeliest tokens, given the true ones of every coarser scale."""
        labels, tokens, hidden = batch["labels"], self.tokens_of(batch), batch.get("hidden")
        decode = self.tokenizer.decode
        images = {"reconstruction": decode(tokens)}
        if hidden is not None:
            flags, side = hidden_flags(hidden, self.scales.length), self.scales.sides[-1]
            cells = flags[:, self.scales.spans[-1]].view(-1, 1, side, side)
            covered = cells.repeat_interleave(self.sizes.stride, 2).repeat_interleave(self.sizes.stride, 3)
            images["masked input"] = decode(tokens, flags).masked_fill(covered, 0)
        images["next-scale prediction"] = decode(self.logits(model, labels, tokens, None).argmax(-1))
        if hidden is not None:
            guesses = self.logits(model, labels, tokens, hidden).argmax(-1)
            images["masked prediction"] = decode(tokens.scatter(1, hidden, guesses))
        pictures = {"original": batch["pixels"]} if "pixels" in batch else {}
        pictures |= {name: to_pixels(image) for name, image in images.items()}
        wanted = [(label, number) for number, label in enumerate(labels.tolist())]
        pictures["sample of the class"] = self.painter(model, self.recipe.sampling)(wanted)
        return {name: pixels.cpu().numpy() for name, pixels in pictures.items()}

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        config = options.applied_to(self.recipe.sampling)
        paint = self.painter(model, config)
        yield write_samples(
            lambda wanted: paint(wanted).cpu().numpy(), self.classes, options, config.batch, team
        )
