"""The touch-align engine's training half: its model, its four kinds of batch and their losses."""

import logging
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from data_tools.sources.touch.moments import CLIP_FRAMES
from ds_train.engines.touch_align import clip, colours, convert_weights, data, losses, model, text_assets
from ds_train.engines.touch_align.captions import Captions
from ds_train.engines.touch_align.config import TouchAlignRecipe
from ds_train.engines.touch_align.partners import TRIPLETS, Partners
from ds_train.engines.touch_align.sensor_table import UNIVERSAL_ROW, SensorTable
from ds_train.engines.touch_align.towers import SEEN_FRAMES, patchify
from ds_train.frozen import Frozen, shapes_of
from ds_train.modeling.hub import pretrained_weights
from ds_train.task import Batch, Context, Engine, Origins, Outcome, Pairs, ParameterGroup, Reader, WeightFile
from ds_train.tensors.stored import StoredTensor, in_memory

log = logging.getLogger(__name__)

_PARTNER_TRIES = 8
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


class Training(Engine[TouchAlignRecipe]):
    def __init__(self, recipe: TouchAlignRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        self.sizes, self.sensors = clip.ClipSizes(folder), SensorTable.read(folder)
        self.captions = Captions(folder, self.sizes)
        self.patches = (self.sizes.size // self.sizes.patch) ** 2
        self.kept = max(1, int(self.patches * (1 - Fraction(str(recipe.objective.mask_ratio)))))
        # By dataset and kind of triplet.
        self._partners: dict[tuple[Dataset, str], Partners] = {}

    @classmethod
    def write_assets(cls, recipe: TouchAlignRecipe, origins: Origins, folder: Path) -> None:
        clip.write_sizes(recipe.model, origins.inherited, folder)
        is_published = bool(recipe.model.weights or recipe.init.weights)
        SensorTable.choose(origins, is_published).write(folder)
        if recipe.aligns:
            text_assets.write(recipe, origins, folder)

    # The model

    def build_model(self) -> model.TouchAlign:
        return model.TouchAlign(self.recipe, self.sizes.vision, self.sizes.embedding, self.sensors.size)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        model.initialize(name, tensor, generator)

    def pretrained(self) -> list[WeightFile]:
        config = self.recipe.model
        if config.weights:
            return [WeightFile("model.weights", config.weights, ("",), convert_weights.from_published)]
        if not config.clip:
            return []
        path = pretrained_weights(clip.KEY, config.clip)
        return [WeightFile(clip.KEY, path, ("",), convert_weights.touch_from_clip)]

    def adapt(self, tensors: dict[str, StoredTensor], read: Reader) -> dict[str, StoredTensor]:
        """A vision tower that the parent lacks comes from CLIP, and any other part starts afresh."""
        tensors, name = dict(tensors), self.recipe.model.clip
        if table := tensors.get("touch.sensors"):
            tensors["touch.sensors"] = in_memory(self.sensors.extended(table.whole()))
        if self.recipe.aligns and name and "vision.kernel" not in tensors:
            tensors |= convert_weights.vision_of(read(pretrained_weights(clip.KEY, name)))
        present = {"touch", *(key.partition(".")[0] for key in tensors)}
        for key, shape in shapes_of(self.build_model).items():
            may_be_new = key.partition(".")[0] not in present or ".lora_" in key or key == "touch.sensors"
            if may_be_new and key not in tensors:
                tensors[key] = self.fresh_tensor(key, shape)
        return tensors

    def parameter_group(self, name: str) -> ParameterGroup:
        terms = next(terms for prefix, terms in _TRAINED_BY.items() if name.startswith(prefix))
        is_vector = name.endswith(("bias", "class_token", "log_scale")) or "norm" in name
        return ParameterGroup("model", decay=not is_vector, terms=terms)

    def frozen(self) -> Iterable[Frozen]:
        return [self.captions.tower] if self.recipe.aligns else []

    # The data

    def check_dataset(self, dataset: Dataset) -> None:
        if not dataset.groups.keys() & TRIPLETS.values():
            raise UserError(f"{dataset.path}: has no frames; pack touch data with `ds-shard pack touch`")
        if self.recipe.aligns and "caption" in dataset.manifest.fields:
            _ = self.captions.tokenizer

    def start_training(self, datasets: Sequence[Dataset]) -> None:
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
        objective, kind = self.recipe.objective, context.group
        augment = self.recipe.inputs.augment if context.training else "off"
        is_universal = rng.random() < objective.universal_chance(context.progress) and context.training

        def touch(one: Sample) -> data.Touch:
            sensor = UNIVERSAL_ROW if is_universal else self.sensors.row_of(one.fields.get("sensor"))
            positions = data.window(one, rng, context.training)[-_LAST_FRAMES[kind] :]
            return data.load_touch(one, positions, sensor, self.sizes.size, augment, rng)

        example = data.Example([touch(sample)], {} if context.training else sample.fields)
        if kind in TRIPLETS:
            example.touches += self._partners_of(sample, kind, rng, touch)
            return example
        if self.recipe.aligns:
            example.photo = data.load_photo(sample, self.sizes.size, augment, rng)
            example.tokens = self.captions.tokens_of(sample.fields)
        if objective.mae:
            example.kept = rng.permutation(self.patches)[: self.kept]
        return example

    def _partners_of(
        self, anchor: Sample, kind: str, rng: np.random.Generator, touch: Callable[[Sample], data.Touch]
    ) -> list[data.Touch]:
        """A damaged partner is drawn again. It is reported in its own turn."""
        if (partners := self._partners.get((anchor.dataset, kind))) is None:
            partners = self._partners[anchor.dataset, kind] = Partners([anchor.dataset], TRIPLETS[kind])
        for _ in range(_PARTNER_TRIES):
            drawn = partners.draw(anchor, rng)
            try:
                return list(map(touch, drawn))
            except BadSample as error:
                cause = error
        raise BadSample(f"none of {_PARTNER_TRIES} pairs of partners could be used: {cause}")

    def collate(self, examples: list[data.Example], rng: np.random.Generator, context: Context) -> Batch:
        batch = data.stack_touches(examples) | {"context": context}
        has_pairs = self.recipe.aligns and context.group in TRIPLETS.values()
        return batch | data.stack_pairs(examples, self.sizes.size) if has_pairs else batch

    # The objective

    def weights(self, context: Context) -> dict[str, float]:
        objective = self.recipe.objective
        if context.group in TRIPLETS:
            return {"matching": objective.matching}
        contrasts = {term: getattr(objective, term) for term in _CONTRASTS if self.recipe.aligns}
        return contrasts | {term: 1.0 for term in _RECONSTRUCTIONS.get(context.group, ()) if objective.mae}

    def counts(self, batch: Batch) -> dict[str, float]:
        counts: dict[str, float] = dict.fromkeys(("matching", *_MASKED), len(batch["fields"]))
        places = ("touches_with_photo", "photos_with_text", "touches_with_text")
        return counts | {
            term: len(batch.get(rows, ())) for term, rows in zip(_CONTRASTS, places, strict=True)
        }

    def negatives_span_step(self, context: Context) -> bool:
        return self.recipe.objective.negatives == "global" and "touch_text" in self.weights(context)

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        patches, sensors, context = self.touch_patches(batch), batch["sensors"], batch["context"]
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
        outputs = model(self.touch_patches(batch), batch["sensors"], **self.aligned_inputs(batch))
        return self.pairs_in(outputs, batch)

    def touch_patches(self, batch: Batch) -> Tensor:
        images = colours.jittered(colours.to_images(batch["touch"]), batch)
        return patchify(colours.normalised(images, colours.TOUCH), self.sizes.patch)

    def aligned_inputs(self, batch: Batch) -> dict[str, Tensor]:
        if "aligned" not in batch:
            return {}
        photos = colours.normalised(colours.to_images(batch["photos"]), colours.PHOTO)
        return {"aligned": batch["aligned"], "photos": patchify(photos, self.sizes.patch)}

    def pairs_in(self, outputs: dict[str, Tensor], batch: Batch) -> dict[str, Pairs]:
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
