"""The touch-align engine: training, and what a trained model is used for."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from data_tools.errors import BadSample, UserError
from data_tools.reader import Sample
from data_tools.util.sensors import UNIVERSAL, sensor_name
from ds_train.engines.touch_align import colours, data, predictions, probe
from ds_train.engines.touch_align.config import PredictOptions
from ds_train.engines.touch_align.model import TouchAlign
from ds_train.engines.touch_align.predictions import Embedded
from ds_train.engines.touch_align.retrieval import recalls
from ds_train.engines.touch_align.towers import SEEN_FRAMES, SENSOR_TOKENS
from ds_train.engines.touch_align.training import Training
from ds_train.task import Batch, Context, Evaluation, OpenData, Team
from ds_train.toolkit.previews import preview_sheet

log = logging.getLogger(__name__)

# Kinds of batch that hold touch alone, and the kinds of sample that they are made from.
_ALONE = {"still": "stills", "clip": "clips"}
_TEXTS = {"caption", "tokens"}
# The log shows the first few metrics.
_HEADLINES = ("loss", "touch_to_vision/r@1", "touch_to_text/r@1", "matching_accuracy")


class TouchAlignEngine(Training):
    predict_options = PredictOptions

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> data.Example:
        if context.group not in (probe.KIND, *_ALONE):
            return super().prepare(sample, rng, context)
        window, fields = data.window(sample, rng, training=False), sample.fields
        views = [window[:SEEN_FRAMES] if context.group == "clip" else window[-1:]]
        if context.group == probe.KIND and fields.get("fingers") == sample.frame_count:
            views = [[finger] for finger in range(sample.frame_count)]
        elif context.group == probe.KIND and "fingers" in sample.dataset.manifest.fields:
            raise BadSample("it does not have one frame for each finger, as the others do")
        augment = self.recipe.probe.resolved().augment if context.training else "off"
        sensor = self.sensors.row_of(fields.get("sensor"))
        return data.Example(
            [data.load_touch(sample, view, sensor, self.sizes.size, augment, rng) for view in views], fields
        )

    def features(self, model: TouchAlign, sensor: str | None, pooling: str, batch: Batch) -> np.ndarray:
        """Unnormalised, with those of a sample's fingers side by side. `sensor` replaces the samples' own."""
        sensors = (
            torch.full_like(batch["sensors"], self.sensors.row_of(sensor)) if sensor else batch["sensors"]
        )
        features = model.touch(self.touch_patches(batch), sensors, every_token=pooling == "patches").float()
        if pooling == "patches":
            features = features[:, 1 + SENSOR_TOKENS :].mean(1)
        return torch.cat(features.split(len(batch["fields"])), dim=1).cpu().numpy()

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        recipe, metrics = self.recipe, dict[str, float]()
        if recipe.probe.train:
            config = recipe.probe.resolved()
            metrics |= probe.run_probe(
                config, partial(self.features, model, config.sensor, config.pooling), evaluation
            )
        if recipe.aligns or recipe.objective.mae:
            metrics |= evaluation.losses()
        fields = evaluation.dataset.manifest.fields.keys()
        if recipe.aligns and recipe.retrieval.samples and fields & {"photo", *_TEXTS}:
            metrics |= self._retrieval(model, evaluation)
        return {name: metrics[name] for name in _HEADLINES if name in metrics} | metrics

    def _retrieval(self, model: TouchAlign, evaluation: Evaluation) -> dict[str, float]:
        """Photos are told apart by item, and captions by their words."""

        def embed(batch: Batch) -> dict[str, list[Any]]:
            pairs, aligned = self.pairs(model, batch), batch["aligned"]
            fields = [batch["fields"][at] for at in aligned[batch["touches_with_photo"]].tolist()]
            keys = {
                "vision": [str(one.get("item", one.get("id"))) for one in fields],
                "text": batch["tokens"],
            }
            return {
                name: list(
                    zip(*(side.cpu().numpy() for side in pairs[f"touch_{name}"][:2]), own, strict=True)
                )
                for name, own in keys.items()
            }

        config, metrics = self.recipe.retrieval, dict[str, float]()
        parts = evaluation.map(embed, evaluation.dataset.spread(config.samples))
        for name in ("vision", "text"):
            if found := [one for _, part in parts for one in part[name]]:
                queries, targets, keys = zip(*found, strict=True)
                scores = recalls(np.stack(queries), np.stack(targets), keys, config.among)
                metrics |= {f"touch_to_{name}/{metric}": value for metric, value in scores.items()}
        return metrics

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        groups = evaluation.dataset.groups
        rows = groups.get("clips") or groups["stills"]
        chosen = rows[:: -(-len(rows) // count)] if self.recipe.objective.mae else ()
        return preview_sheet(evaluation.map(partial(self._pictures, model), chosen))

    def _pictures(self, model: TouchAlign, batch: Batch) -> Batch:
        patches, kept, patch = self.touch_patches(batch), batch["kept"], self.sizes.patch
        predicted = model(patches, batch["sensors"], kept=kept)["pixels"]
        seen = functional.one_hot(kept, self.patches).any(1)[..., None]
        last = min(SEEN_FRAMES, patches.shape[2]) - 1
        rows = {
            "original": patches[:, :, last],
            "masked input": patches[:, :, last] * seen,
            "reconstruction": torch.where(seen, patches[:, :, last], predicted[:, :, last]),
        }
        if last:
            rows |= {"next frame": patches[:, :, -1], "its prediction": predicted[:, :, -1]}
        cells = torch.stack(list(rows.values()), dim=1).unflatten(3, (patch, patch, 3))
        images = cells.unflatten(2, (self.sizes.size // patch, -1)).permute(0, 1, 6, 2, 4, 3, 5)
        pixels = colours.to_pixels(images.flatten(5).flatten(3, 4)).cpu().numpy()
        return dict(zip(rows, pixels.swapaxes(0, 1), strict=True))

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Embeddings for `out`; nearest captions if `captions` is given, or if `out` is not."""
        predictions.check_output(options)
        evaluation, describes = open_data(options.data), bool(options.captions or not options.out)
        dataset = evaluation.dataset
        if describes and not self.recipe.aligns:
            raise UserError("a stage 1 model knows no captions; write its embeddings with out=FILE.npz")
        if describes and not (options.captions or dataset.manifest.fields.keys() & _TEXTS):
            raise UserError(
                f"{dataset.path}: has no captions to choose from; pass captions=FILE, or out=FILE.npz"
            )
        listed = options.captions and predictions.listed_captions(options.captions, self.captions)
        samples = self._embedded(model, evaluation, options.sensor)
        if out := options.out:
            yield team.once(lambda: predictions.write_embeddings(out, samples))
        if describes:
            candidates = listed or predictions.own_captions(samples, self.captions)
            yield from predictions.nearest(
                samples, candidates, self.captions, options.top, model.log_scale.device
            )

    def _embedded(self, model: TouchAlign, evaluation: Evaluation, sensor: str | None) -> list[Embedded]:
        def embed(kind: str, batch: Batch) -> list[Embedded]:
            names = [sensor_name(sensor or fields.get("sensor")) for fields in batch["fields"]]
            features = self.features(model, sensor, "class", batch)
            return list(map(Embedded, batch["fields"], [kind] * len(names), names, features))

        samples = [
            one
            for kind, group in _ALONE.items()
            for _, part in evaluation.map(
                partial(embed, kind), evaluation.dataset.groups.get(group, ()), Context(False, kind)
            )
            for one in part
        ]
        if not samples:
            raise UserError(f"{evaluation.dataset.path}: has no frames that can be read")
        if unseen := {one.sensor for one in samples} - {UNIVERSAL, *self.sensors.rows}:
            known = ", ".join(self.sensors.rows) or "none"
            log.warning(
                "%s: unseen, so embedded with the universal tokens (known: %s)",
                ", ".join(sorted(unseen)),
                known,
            )
        return [one._replace(sensor=UNIVERSAL) if one.sensor in unseen else one for one in samples]


ENGINE = TouchAlignEngine
