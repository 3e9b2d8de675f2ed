"""Train the generator on a frozen tokenizer's tokens, in either phase, and sample from it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from data_tools.reader import Dataset, Sample
from ds_train.engines.masked_image import assets, convert_weights, data, metrics, token_cache
from ds_train.engines.masked_image.classes import Classes, check_labelled
from ds_train.engines.masked_image.config import MaskedImageRecipe, Objective, PredictOptions, Sampling
from ds_train.engines.masked_image.editing import Canvas
from ds_train.engines.masked_image.losses import token_outcome
from ds_train.engines.masked_image.model import Generator, hidden_flags, initialize_generator
from ds_train.engines.masked_image.networks.vqvae import FrozenTokenizer
from ds_train.engines.masked_image.predict import write_samples
from ds_train.engines.masked_image.previews import generator_previews
from ds_train.engines.masked_image.sampling import Known, SampleIds, Sampler
from ds_train.engines.masked_image.scales import Scales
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
from ds_train.toolkit.previews import preview_sheet
from ds_train.toolkit.weight_files import StoredTensor, in_memory

_VALIDATION_MASK_RATIO = 0.5
# What `refine=auto` means in an edit, where only the masked branch sees the kept tokens of its own scale.
_EDITING_PASSES = 4
_VALIDATION_OBJECTIVE = Objective(scale_weights="tokens", label_smoothing=0)
_NO_DECAY = ("bias", "log_sharpness", "start", "positions", "levels")


class Example(NamedTuple):
    """One prepared sample."""

    # The batch's key for `content`: "pixels", or "tokens" if it comes from a token cache.
    key: str
    content: Tensor
    label: int
    # A uniform random number for each position, which decides the tokens that the masked phase hides.
    noise: np.ndarray


class GeneratorEngine(Engine[MaskedImageRecipe]):
    """Trains the generator: next-scale prediction in phase 1, and masked refinement in phase 2."""

    predict_options = PredictOptions

    def __init__(self, recipe: MaskedImageRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        self.is_masked = recipe.objective.phase == "masked"
        self.scales = Scales(recipe.inputs.sides)
        self.classes = Classes.read(folder)
        self.sizes = assets.tokenizer_sizes(folder)
        self.fingerprint = assets.read_fingerprint(folder)
        self.tokenizer = FrozenTokenizer(folder / assets.WEIGHTS, self.sizes, self.scales)

    @classmethod
    def write_assets(cls, recipe: MaskedImageRecipe, origins: Origins, folder: Path) -> None:
        """Save the frozen tokenizer and the class table."""
        has_first_weights = recipe.init.weights or recipe.model.weights or origins.shapes_only
        if recipe.objective.phase == "masked" and not has_first_weights:
            raise UserError(
                "the masked phase starts from phase 1: pass init.weights=RUN or model.weights=FILE"
            )
        assets.write_frozen_tokenizer(recipe, origins, folder)
        Classes.choose(recipe, origins).write(folder)

    # The model

    def build_model(self) -> Generator:
        """Build the generator, with its masked branch in the masked phase."""
        return Generator(
            self.recipe.model,
            self.scales,
            self.classes.count,
            self.sizes.codes,
            self.sizes.channels,
            masked=self.is_masked,
        )

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Give a parameter its first values."""
        initialize_generator(self.recipe.model, name, tensor, generator)

    def pretrained(self) -> list[WeightFile]:
        """Name the published weights in `model.weights`, if that is set."""
        model = self.recipe.model
        convert = partial(convert_weights.from_generator, shared_blocks=model.depth - model.branch_blocks)
        return [WeightFile("model.weights", model.weights, ("",), convert)] if model.weights else []

    def adapt(self, tensors: dict[str, StoredTensor], read: Reader) -> dict[str, StoredTensor]:
        """Add what the starting weights lack: a table for new classes, or a masked branch.

        The masked branch starts as a copy of the next-scale one.
        """
        tensors = dict(tensors)
        if self.recipe.model.new_classes and "classes.weight" in tensors:
            # Every class starts as "no class", so fine-tuning starts from the unconditional model.
            no_class = tensors["classes.weight"].whole()[-1:]
            tensors["classes.weight"] = in_memory(no_class.repeat(self.classes.count + 1, axis=0))
        if self.is_masked and "mask_vector" not in tensors:
            copied = [name for name in tensors if name.startswith("next_scale.")]
            tensors |= {name.replace("next_scale.", "masked."): tensors[name] for name in copied}
            tensors["mask_vector"] = self.fresh_tensor("mask_vector", (self.recipe.model.width,))
        return tensors

    def parameter_group(self, name: str) -> ParameterGroup:
        """Put every parameter in one group, and spare biases and position embeddings from weight decay."""
        return ParameterGroup("generator", decay=not name.endswith(_NO_DECAY))

    def frozen(self) -> Iterable[Frozen]:
        """Return the tokenizer's encoder, quantizer and decoder."""
        return self.tokenizer.parts.values()

    # The data

    def check_dataset(self, dataset: Dataset) -> None:
        """Refuse a dataset that is not labelled images or a matching token cache."""
        if token_cache.is_cache(dataset):
            token_cache.check(dataset, self.recipe.inputs, self.fingerprint)
        else:
            data.check_images(dataset)
        self.classes.check(dataset)

    def start_training(self, datasets: Sequence[Dataset]) -> None:
        """Refuse a token cache whose flips are not the recipe's. Validation reads no flipped crop."""
        for dataset in filter(token_cache.is_cache, datasets):
            token_cache.check_flips(dataset, self.recipe.inputs)

    def cacher(self, dataset: Dataset, count: int) -> Cacher:
        """Return what tokenizes `count` crops of each image for `ds-train cache`."""
        if token_cache.is_cache(dataset):
            raise UserError(f"{dataset.path}: is a token cache already")
        data.check_images(dataset)
        check_labelled(dataset)
        return token_cache.TokenCacher(dataset, self.tokenizer, self.fingerprint, self.recipe.inputs, count)

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Example:
        """Load one crop or its tokens. In training, sometimes drop the label, for guidance."""
        is_cached = token_cache.is_cache(sample.dataset)
        read = token_cache.read if is_cached else data.load_crop
        inputs = self.recipe.inputs
        content = read(sample, inputs, data.crop_draw(rng, inputs), training=context.training)
        label = self.classes.row_of(sample)
        if context.training and rng.random() < self.recipe.objective.label_dropout:
            label = self.classes.count
        noise = rng.random(self.scales.length if self.is_masked else 0)
        return Example("tokens" if is_cached else "pixels", content, label, noise)

    def collate(self, examples: list[Example], rng: np.random.Generator, context: Context) -> Batch:
        """Stack samples and, in the masked phase, choose the batch's mask ratio.

        Returns:
            "pixels" [batch, size, size, 3] or "tokens" [batch, positions]; "labels" [batch]; "predicted", the
            number of tokens to predict in each scale; and in the masked phase "hidden" [batch, count].
        """
        batch: Batch = {
            examples[0].key: torch.stack([example.content for example in examples]),
            "labels": torch.tensor([example.label for example in examples]),
            "predicted": self.scales.sizes,
            "training": context.training,
        }
        if self.is_masked:
            mask_ratio = 1 - rng.random() if context.training else _VALIDATION_MASK_RATIO
            batch["predicted"] = self.scales.hidden_counts(mask_ratio)
            noise = np.stack([example.noise for example in examples])
            batch["hidden"] = data.hidden_positions(noise, self.scales, batch["predicted"])
        return batch

    # The objective

    def weights(self, context: Context) -> dict[str, float]:
        """Give the single loss term a weight of 1."""
        return {"tokens": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count images and not tokens, so that every mask ratio weighs the same."""
        return {"tokens": len(batch["labels"])}

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Predict a micro-batch's tokens, or only its hidden ones, and score them."""
        tokens = self.tokens_of(batch)
        hidden = batch.get("hidden")
        logits = self.logits(model, batch["labels"], tokens, hidden)
        return self.score(logits, tokens if hidden is None else tokens.gather(1, hidden), batch)

    def tokens_of(self, batch: Batch) -> Tensor:
        """Return a batch's tokens [batch, positions], encoding its pixels unless they come from a cache."""
        return (
            batch["tokens"] if "tokens" in batch else self.tokenizer.encode(data.to_images(batch["pixels"]))
        )

    def logits(
        self, model: Callable[..., Any], labels: Tensor, tokens: Tensor, hidden: Tensor | None
    ) -> Tensor:
        """Run the model with teacher forcing on tokens [batch, positions].

        Returns:
            Logits [batch, positions, codes] or, given `hidden` [batch, count], [batch, count, codes].
        """
        quantizer = self.tokenizer.quantizer(tokens.device)
        if hidden is None:
            return model(labels, quantizer.coarser_inputs(tokens))
        left_out = hidden_flags(hidden, self.scales.length) if self.recipe.model.seal_hidden else None
        return model(labels, quantizer.coarser_inputs(tokens), quantizer.own_inputs(tokens, left_out), hidden)

    def score(self, logits: Tensor, targets: Tensor, batch: Batch) -> Outcome:
        """Compute the loss and the logged measures. Validation is neither weighted by scale nor smoothed."""
        objective = self.recipe.objective if batch["training"] else _VALIDATION_OBJECTIVE
        weighting = objective.scale_weights or ("tokens" if self.is_masked else "log-normal")
        counts = batch["predicted"]
        outcome = token_outcome(
            logits, targets, counts, self.scales.weights(weighting, counts), objective.label_smoothing
        )
        if self.is_masked:
            outcome.measures["mask_ratio"] = (
                torch.tensor(targets.numel()),
                len(targets) * (self.scales.length - 1),
            )
        return outcome

    # Using the model

    def image_sampler(
        self, model: Generator, config: Sampling, known: Known | None = None
    ) -> Callable[[SampleIds], Tensor]:
        """Return a function that generates uint8 images [batch, size, size, 3] for sample ids."""
        quantizer = self.tokenizer.quantizer(model.start.device)
        sampler = Sampler(model, quantizer, config, seal_hidden=self.recipe.model.seal_hidden)
        return lambda sample_ids: data.to_pixels(self.tokenizer.decode(sampler(sample_ids, known)))

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        """Report the losses, and compare real images with as many samples of the same classes."""
        # The overall values come before those of each scale.
        losses = dict(sorted(evaluation.losses().items(), key=lambda item: "scale_" in item[0]))
        rows = metrics.reference_rows(self.recipe.quality, evaluation)
        extractor = metrics.open_extractor(self.recipe.quality, model.start.device) if rows else None
        if not extractor:
            return losses
        generate = self.image_sampler(model, self.recipe.sampling)
        real = evaluation.map(lambda batch: (extractor(batch["pixels"]), batch["labels"].tolist()), rows)
        class_sizes = Counter(label for _, (_, labels) in real for label in labels)
        sample_ids = [
            (label, number) for label in sorted(class_sizes) for number in range(class_sizes[label])
        ]
        size = self.recipe.sampling.batch
        return losses | evaluation.team.collect(
            "Sampling",
            lambda batch_ids: extractor(generate(batch_ids)),
            [sample_ids[start : start + size] for start in range(0, len(sample_ids), size)],
            partial(extractor.compare, [features for _, (features, _) in real]),
        )

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        """Draw validation images beside the model's predictions and samples."""
        return preview_sheet(
            evaluation.map(partial(generator_previews, self, model), evaluation.dataset.spread(count))
        )

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Generate samples, or edits of `options.image`, and write them to `options.out`."""
        config = options.applied_to(self.recipe.sampling)
        if options.image:
            canvas = Canvas.read(options.image, options.mask, options.extend)
            edit = self.image_editor(model, config, canvas)
            yield write_samples(edit, self.classes, options, config.batch, team, canvas.marked())
            return
        generate = self.image_sampler(model, config)
        yield write_samples(
            lambda sample_ids: generate(sample_ids).cpu().numpy(), self.classes, options, config.batch, team
        )

    def image_editor(
        self, model: Generator, config: Sampling, canvas: Canvas
    ) -> Callable[[SampleIds], np.ndarray]:
        """Return a function that fills in a canvas for sample ids, as uint8 [batch, height, width, 3]."""
        if config.refine == "auto" and self.is_masked:
            config = config.model_copy(update={"refine": _EDITING_PASSES})
        device = model.start.device
        pixels = canvas.square(self.recipe.inputs.size).to(device)
        (tokens,) = self.tokenizer.encode(data.to_images(pixels[None]))
        generate = self.image_sampler(model, config, Known(tokens, canvas.token_mask(self.scales).to(device)))
        return lambda sample_ids: np.stack([canvas.filled(one) for one in generate(sample_ids).cpu().numpy()])
