"""The touch-align engine. A batch holds stills, clips, or triplets of either."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from data_tools.sources.touch.moments import CLIP_FRAMES
from ds_train.engines.touch_align import assets, colours, convert_weights, data, losses, model, predict, probe
from ds_train.engines.touch_align.captions import Captions
from ds_train.engines.touch_align.config import PredictOptions, TouchAlignRecipe
from ds_train.engines.touch_align.metrics import evaluate_retrieval
from ds_train.engines.touch_align.networks.towers import SEEN_FRAMES, SENSOR_TOKENS, patchify
from ds_train.engines.touch_align.previews import reconstruction_images
from ds_train.engines.touch_align.sensor_table import UNIVERSAL_ROW, SensorTable
from ds_train.engines.touch_align.triplets import TRIPLETS, Partners
from ds_train.frozen import Frozen, shapes_of
from ds_train.task import (
    Batch,
    Context,
    Engine,
    Evaluation,
    OpenData,
    Origins,
    Outcome,
    Pairs,
    ParameterGroup,
    Reader,
    Team,
    WeightFile,
)
from ds_train.toolkit.previews import preview_sheet
from ds_train.toolkit.weight_files import StoredTensor, in_memory, pretrained_weights

log = logging.getLogger(__name__)

_PARTNER_TRIES = 8
_TEXT_FIELDS = {"caption", "tokens"}
# These metrics come first, since the log shows only the first few.
_HEADLINES = ("loss", "touch_to_vision/r@1", "touch_to_text/r@1", "matching_accuracy")
# How many frames each kind of batch takes from the end of a sample's window.
_LAST_FRAMES = {"stills": 1, "clips": CLIP_FRAMES, "still-triplets": 1, "clip-triplets": SEEN_FRAMES}
_CONTRASTS = ("touch_vision", "text_vision", "touch_text")
_RECONSTRUCTIONS = {"stills": ("mae_stills",), "clips": ("mae_clips", "next_frame")}
_UNMASKED = ("touch_vision", "touch_text", "matching")
_MASKED = (*_RECONSTRUCTIONS["stills"], *_RECONSTRUCTIONS["clips"])
# The terms that train each part. The first prefix that fits counts.
_TRAINED_BY = {
    "touch.output_norm.": _UNMASKED,
    "touch.": (*_UNMASKED, *_MASKED),
    "decoder.still_head.": _RECONSTRUCTIONS["stills"],
    "decoder.clip_head.": _RECONSTRUCTIONS["clips"],
    "decoder.": _MASKED,
    "vision.": ("touch_vision", "text_vision"),
    "log_scale": _CONTRASTS,
    "matcher.": ("matching",),
}


class TouchAlignEngine(Engine[TouchAlignRecipe]):
    """Trains a touch encoder to reconstruct, to align with photos and text, and to match sensors."""

    predict_options = PredictOptions

    def __init__(self, recipe: TouchAlignRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        self.sizes = assets.ClipSizes(folder)
        self.sensors = SensorTable.read(folder)
        self.captions = Captions(folder, self.sizes)
        self.patches = (self.sizes.size // self.sizes.patch) ** 2
        # How many of a touch's patches the masked pass sees.
        self.kept = max(1, int(self.patches * (1 - Fraction(str(recipe.objective.mask_ratio)))))
        # By dataset and kind of triplet.
        self._partners: dict[tuple[Dataset, str], Partners] = {}

    @classmethod
    def write_assets(cls, recipe: TouchAlignRecipe, origins: Origins, folder: Path) -> None:
        """Save CLIP's sizes and the sensor table, and in stage 2 the tokenizer and text tower."""
        assets.write_sizes(recipe.model, origins.inherited, folder)
        is_published = bool(recipe.model.weights or recipe.init.weights)
        SensorTable.choose(origins, is_published=is_published).write(folder)
        if recipe.aligns:
            assets.write_text_tower(recipe, origins, folder)

    # The model

    def build_model(self) -> model.TouchAlign:
        return model.TouchAlign(self.recipe, self.sizes.vision, self.sizes.embedding, self.sensors.size)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        model.initialize(name, tensor, generator)

    def pretrained(self) -> list[WeightFile]:
        """Name the published checkpoint, or else the CLIP that the touch tower starts from."""
        config = self.recipe.model
        if config.weights:
            return [WeightFile("model.weights", config.weights, ("",), convert_weights.from_published)]
        if not config.clip:
            return []
        path = pretrained_weights(assets.KEY, config.clip)
        return [WeightFile(assets.KEY, path, ("",), convert_weights.touch_from_clip)]

    def adapt(self, tensors: dict[str, StoredTensor], read: Reader) -> dict[str, StoredTensor]:
        """Add the parts that the starting weights lack: the vision tower from CLIP, and others afresh."""
        tensors = dict(tensors)
        name = self.recipe.model.clip
        if "touch.sensors" in tensors:
            tensors["touch.sensors"] = in_memory(self.sensors.extended(tensors["touch.sensors"].whole()))
        if self.recipe.aligns and name and "vision.kernel" not in tensors:
            tensors |= convert_weights.vision_of(read(pretrained_weights(assets.KEY, name)))
        present = {"touch", *(key.partition(".")[0] for key in tensors)}
        for key, shape in shapes_of(self.build_model).items():
            may_be_new = key.partition(".")[0] not in present or ".lora_" in key or key == "touch.sensors"
            if may_be_new and key not in tensors:
                tensors[key] = self.fresh_tensor(key, shape)
        return tensors

    def parameter_group(self, name: str) -> ParameterGroup:
        """Tie a parameter to the loss terms that train it. Only matrices decay."""
        terms = next(terms for prefix, terms in _TRAINED_BY.items() if name.startswith(prefix))
        is_vector = name.endswith(("bias", "class_token", "log_scale")) or "norm" in name
        return ParameterGroup("model", decay=not is_vector, terms=terms)

    def frozen(self) -> Iterable[Frozen]:
        return [self.captions.tower] if self.recipe.aligns else []

    # The data

    def check_dataset(self, dataset: Dataset) -> None:
        """Refuse a dataset without frames, or with captions that the model cannot tokenize."""
        if not dataset.groups.keys() & TRIPLETS.values():
            raise UserError(f"{dataset.path}: has no frames; pack touch data with `ds-shard pack touch`")
        if self.recipe.aligns and "caption" in dataset.manifest.fields:
            _ = self.captions.tokenizer  # Opening it raises the error.

    def start_training(self, datasets: Sequence[Dataset]) -> None:
        """Index the training sets together, so that a negative may come from any of them."""
        recipe = self.recipe
        if not (recipe.aligns or recipe.objective.mae):
            raise UserError(
                "stage 1 with objective.mae=false has no loss; it is only for importing an encoder"
            )
        kinds = {kind for dataset in datasets for kind in recipe.kinds_in(dataset)} & TRIPLETS.keys()
        for kind in kinds:
            partners = Partners(datasets, TRIPLETS[kind])
            self._partners |= {(dataset, kind): partners for dataset in datasets}
        if recipe.aligns and recipe.objective.matching and not kinds:
            log.warning(
                "no item of data.train was touched by two sensors, so the matching head is not trained"
            )

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> data.Example:
        """Decode a touch, and either its triplet's partners or its photo, caption and patch mask."""
        kind = context.group
        if kind == probe.KIND or kind in data.TOUCH_ONLY:
            return self._prepare_touch_only(sample, rng, context)
        objective = self.recipe.objective
        augment = self.recipe.inputs.augment if context.training else "off"
        is_universal = rng.random() < objective.universal_chance(context.progress) and context.training

        def load(member: Sample) -> data.Touch:
            sensor = UNIVERSAL_ROW if is_universal else self.sensors.row_of(member.fields.get("sensor"))
            positions = data.window(member, rng, training=context.training)[-_LAST_FRAMES[kind] :]
            return data.load_touch(member, positions, sensor, self.sizes.size, augment, rng)

        example = data.Example([load(sample)], {} if context.training else sample.fields)
        if kind in TRIPLETS:
            example.touches += self._partners_of(sample, kind, rng, load)
            return example
        if self.recipe.aligns:
            example.photo = data.load_photo(sample, self.sizes.size, augment, rng)
            example.tokens = self.captions.tokens_of(sample.fields)
        if objective.mae:
            example.kept = rng.permutation(self.patches)[: self.kept]
        return example

    def _prepare_touch_only(self, sample: Sample, rng: np.random.Generator, context: Context) -> data.Example:
        """Decode a still or a clip to embed or probe. A probe takes each finger of a grasp as a still."""
        window = data.window(sample, rng, training=False)
        views = [window[:SEEN_FRAMES] if context.group == "clip" else window[-1:]]
        if context.group == probe.KIND and sample.fields.get("fingers") == sample.frame_count:
            views = [[finger] for finger in range(sample.frame_count)]
        elif context.group == probe.KIND and "fingers" in sample.dataset.manifest.fields:
            raise BadSample("it does not have one frame for each finger, as the others do")
        augment = self.recipe.probe.resolved().augment if context.training else "off"
        sensor = self.sensors.row_of(sample.fields.get("sensor"))
        touches = [data.load_touch(sample, view, sensor, self.sizes.size, augment, rng) for view in views]
        return data.Example(touches, sample.fields)

    def _partners_of(
        self, anchor: Sample, kind: str, rng: np.random.Generator, load: Callable[[Sample], data.Touch]
    ) -> list[data.Touch]:
        """Load a positive and a negative. Damaged ones are drawn again, and reported in their own turn."""
        if (anchor.dataset, kind) not in self._partners:
            self._partners[anchor.dataset, kind] = Partners([anchor.dataset], TRIPLETS[kind])
        for _ in range(_PARTNER_TRIES):
            drawn = self._partners[anchor.dataset, kind].draw(anchor, rng)
            try:
                return list(map(load, drawn))
            except BadSample as error:
                cause = error
        raise BadSample(f"none of {_PARTNER_TRIES} pairs of partners could be used: {cause}")

    def collate(self, examples: list[data.Example], rng: np.random.Generator, context: Context) -> Batch:
        batch = data.stack_touches(examples) | {"context": context}
        has_pairs = self.recipe.aligns and context.group in TRIPLETS.values()
        return batch | data.stack_pairs(examples, self.sizes.size) if has_pairs else batch

    # The objective

    def weights(self, context: Context) -> dict[str, float]:
        """Weigh matching for triplets, and the contrastive and reconstruction terms otherwise."""
        objective = self.recipe.objective
        if context.group in TRIPLETS:
            return {"matching": objective.matching}
        contrasts = {term: getattr(objective, term) for term in _CONTRASTS if self.recipe.aligns}
        return contrasts | {term: 1.0 for term in _RECONSTRUCTIONS.get(context.group, ()) if objective.mae}

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count the pairs for each contrastive term, and the samples for the others."""
        counts: dict[str, float] = dict.fromkeys(("matching", *_MASKED), len(batch["fields"]))
        places = ("touches_with_photo", "photos_with_text", "touches_with_text")
        return counts | {
            term: len(batch.get(rows, ())) for term, rows in zip(_CONTRASTS, places, strict=True)
        }

    def negatives_span_step(self, context: Context) -> bool:
        return self.recipe.objective.negatives == "global" and "touch_text" in self.weights(context)

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Sum the matching or reconstruction losses, and hand the core the contrastive pairs."""
        patches = self.touch_patches(batch)
        sensors, context = batch["sensors"], batch["context"]
        if context.group in TRIPLETS:
            logits = model(patches, sensors, triplets=True)["matches"]
            outcome = Outcome({"matching": losses.matching_sum(logits)})
            outcome.measures["matching_accuracy"] = (losses.matched(logits), logits.numel())
        else:
            outputs = model(patches, sensors, **self.aligned_inputs(batch), kept=batch.get("kept"))
            outcome = Outcome({}, pairs=self.pairs_in(outputs, batch))
            if "pixels" in outputs:
                outcome.sums = losses.reconstruction_sums(outputs["pixels"], patches, batch["kept"])
            if "scale" in outputs and context.training:
                outcome.measures["logit_scale"] = (outputs["scale"], 1)
        if context.training:
            chance = self.recipe.objective.universal_chance(context.progress)
            outcome.measures["universal_chance"] = (torch.tensor(chance, dtype=torch.float64), 1)
            outcome.measures["universal_share"] = ((sensors == UNIVERSAL_ROW).sum(), len(sensors))
        return outcome

    def pairs(self, model: Callable[..., Any], batch: Batch) -> dict[str, Pairs]:
        """Embed the contrastive pairs, without the masked pass."""
        outputs = model(self.touch_patches(batch), batch["sensors"], **self.aligned_inputs(batch))
        return self.pairs_in(outputs, batch)

    def touch_patches(self, batch: Batch) -> Tensor:
        """Jitter, normalise and cut a batch's touches into [count, patches, frames, values]."""
        images = colours.jittered(colours.to_images(batch["touch"]), batch)
        return patchify(colours.normalised(images, colours.TOUCH), self.sizes.patch)

    def aligned_inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return the model's `aligned` and `photos` arguments, if the batch has pairs."""
        if "aligned" not in batch:
            return {}
        photos = colours.normalised(colours.to_images(batch["photos"]), colours.PHOTO)
        return {"aligned": batch["aligned"], "photos": patchify(photos, self.sizes.patch)}

    def pairs_in(self, outputs: dict[str, Tensor], batch: Batch) -> dict[str, Pairs]:
        """Pair up the model's embeddings and the captions', for each contrastive term."""
        if "aligned" not in batch:
            return {}
        touch, scale = outputs["touch"], outputs["scale"]
        photos = outputs["vision"][: len(batch["touches_with_photo"])]
        texts = self.captions.embeddings(batch["tokens"], touch.device)
        return {
            "touch_vision": Pairs(touch[batch["touches_with_photo"]], photos, scale),
            "text_vision": Pairs(texts[batch["texts_with_photo"]], photos[batch["photos_with_text"]], scale),
            "touch_text": Pairs(touch[batch["touches_with_text"]], texts, scale),
        }

    # Using the model

    def features(self, model: Any, sensor: str | None, pooling: str, batch: Batch) -> np.ndarray:
        """Compute a batch's unnormalised touch features.

        Args:
            model: The whole model.
            sensor: Replaces each sample's own sensor.
            pooling: "class" for the class token, or "patches" for the mean of the patches' tokens.
            batch: Stills, clips or grasps.

        Returns:
            [samples, fingers × embedding], with a grasp's fingers side by side.
        """
        device = model.touch.kernel.device
        batch = batch | {name: batch[name].to(device) for name in ("touch", "sensors")}
        sensors = (
            torch.full_like(batch["sensors"], self.sensors.row_of(sensor)) if sensor else batch["sensors"]
        )
        features = model.touch(self.touch_patches(batch), sensors, every_token=pooling == "patches").float()
        if pooling == "patches":
            features = features[:, 1 + SENSOR_TOKENS :].mean(1)
        return torch.cat(features.split(len(batch["fields"])), dim=1).cpu().numpy()

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        """Report the probe, the losses and retrieval, as far as the recipe and the data allow each."""
        recipe = self.recipe
        metrics: dict[str, float] = {}
        if recipe.probe.train:
            config = recipe.probe.resolved()
            metrics |= probe.run_probe(
                config, partial(self.features, model, config.sensor, config.pooling), evaluation
            )
        if recipe.aligns or recipe.objective.mae:
            metrics |= evaluation.losses()
        fields = evaluation.dataset.manifest.fields.keys()
        if recipe.aligns and recipe.retrieval.samples and fields & {"photo", *_TEXT_FIELDS}:
            metrics |= evaluate_retrieval(recipe.retrieval, partial(self.pairs, model), evaluation)
        return {name: metrics[name] for name in _HEADLINES if name in metrics} | metrics

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        """Draw reconstructions of evenly spread clips, or of stills if there are no clips."""
        rows = evaluation.dataset.groups.get("clips") or evaluation.dataset.groups["stills"]
        chosen = rows[:: math.ceil(len(rows) / count)] if self.recipe.objective.mae else ()
        return preview_sheet(
            evaluation.map(
                lambda batch: reconstruction_images(model, self.touch_patches(batch), batch), chosen
            )
        )

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Write embeddings to `out`, and yield the nearest captions if `captions` is set or `out` is not."""
        predict.check_output(options)
        wants_captions = options.captions or not options.out
        if wants_captions and not self.recipe.aligns:
            raise UserError("a stage 1 model knows no captions; write its embeddings with out=FILE.npz")
        listed = predict.listed_captions(options.captions, self.captions) if options.captions else None
        features_of = partial(self.features, model, options.sensor, "class")
        if options.touch:
            samples = predict.embed_files(features_of, options.touch, self.sizes.size, options.sensor, team)
        else:
            evaluation = open_data(options.data)
            if wants_captions and not (listed or evaluation.dataset.manifest.fields.keys() & _TEXT_FIELDS):
                raise UserError(
                    f"{evaluation.dataset.path}: has no captions to choose from; "
                    "pass captions=FILE, or out=FILE.npz"
                )
            samples = predict.embed_dataset(features_of, evaluation, options.sensor)
        samples = predict.with_known_sensors(samples, self.sensors)
        if options.out:
            yield team.once(partial(predict.write_embeddings, options.out, samples))
        if wants_captions:
            candidates = listed or predict.own_captions(samples, self.captions)
            yield from predict.nearest_captions(
                samples, candidates, self.captions, options.top, model.log_scale.device
            )


ENGINE = TouchAlignEngine
