"""The video-seg engine: segment the object that a sentence describes."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from data_tools.errors import UserError
from data_tools.reader import Dataset, Sample
from data_tools.shards.record import KEYFRAMES, VIDEOS
from ds_train.engines.video_seg import annotations, convert_weights, data, losses, metrics, still_metrics
from ds_train.engines.video_seg.assets import ROBERTA
from ds_train.engines.video_seg.config import PredictOptions, VideoSegRecipe
from ds_train.engines.video_seg.model import VideoSeg, initialize
from ds_train.engines.video_seg.networks.mask_head import enlarged
from ds_train.engines.video_seg.predict import (
    segment_clip,
    segment_images,
    submission_files,
    write_submission,
)
from ds_train.engines.video_seg.previews import preview_rows
from ds_train.engines.video_seg.scenes import Scene, first_rows, load_scene
from ds_train.engines.video_seg.segmenter import Segmenter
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
from ds_train.toolkit.previews import sheet
from ds_train.toolkit.weight_files import StoredTensor, pretrained_weights

Item = TypeVar("Item")


class VideoSegEngine(Engine[VideoSegRecipe]):
    """Trains and uses a model that segments, in every frame, the object that a sentence describes."""

    predict_options = PredictOptions

    def __init__(self, recipe: VideoSegRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        self.sentences = data.Sentences(recipe, folder)

    @classmethod
    def write_assets(cls, recipe: VideoSegRecipe, origins: Origins, folder: Path) -> None:
        ROBERTA.write(recipe.model.text, origins, folder)

    def build_model(self) -> VideoSeg:
        return VideoSeg(self.recipe.model, self.sentences.roberta)

    def initialize(self, name: str, tensor: torch.Tensor, generator: torch.Generator) -> None:
        initialize(name, tensor, generator, self.recipe.model.heads)

    def pretrained(self) -> list[WeightFile]:
        """Name the published whole model, or else Video Swin's and RoBERTa's own weights."""
        model = self.recipe.model
        files = []
        if model.weights:
            return [WeightFile("model.weights", model.weights, ("",), convert_weights.from_soc)]
        if model.video.weights:
            files.append(
                WeightFile(
                    "model.video.weights", model.video.weights, ("backbone.",), convert_weights.from_swin
                )
            )
        if model.text.pretrained:
            path = pretrained_weights(ROBERTA.key, model.text.pretrained)
            files.append(WeightFile(ROBERTA.key, path, ("text.",), self._with_pooler))
        return files

    def _with_pooler(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Convert RoBERTa's weights, adding a fresh pooler if they have none, as many do not."""
        width = self.sentences.roberta.hidden_size
        shapes = {"text.pooler.dense.weight": (width, width), "text.pooler.dense.bias": (width,)}
        fresh = {name: self.fresh_tensor(name, shape) for name, shape in shapes.items()}
        return fresh | convert_weights.from_roberta(tensors)

    def parameter_group(self, name: str) -> ParameterGroup:
        """Give the backbone and RoBERTa their own learning rates."""
        if name.startswith("backbone."):
            return ParameterGroup("backbone", self.recipe.model.video.lr_scale)
        if name.startswith("text."):
            return ParameterGroup("text", self.recipe.model.text.lr_scale)
        return ParameterGroup("rest", terms=("contrastive",) if name.startswith("word_fusion.") else ())

    def check_dataset(self, dataset: Dataset) -> None:
        """Refuse a dataset without sentences or masks, or without the labels that classes need."""
        _require_sentences(dataset)
        if not annotations.is_labelled(dataset):
            raise UserError(
                f"{dataset.path}: has no masks, so it can only be submitted, with `ds-train predict`. "
                "To validate, hold out training videos with `ds-shard pack ... --val 0.05`"
            )
        classes = self.recipe.model.classes
        if classes > 1 and "label" not in dataset.manifest.fields:
            raise UserError(f"{dataset.path}: no sample has a label, which model.classes={classes} needs")

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> data.Example | Scene:
        """Decode a clip with its targets, or a whole scene to score."""
        if context.group == VIDEOS:
            return load_scene(sample, self.recipe.inputs)
        example = data.load_example(sample, self.recipe.inputs, rng, training=context.training)
        if self.recipe.model.classes > 1:
            example.label = annotations.whole_number(sample.fields, "label", self.recipe.model.classes)
        return example

    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        if context.group == VIDEOS:
            return {"scene": examples[0]}
        sentences = [example.sentence for example in examples]
        return {
            **data.stack_frames([example.frames for example in examples]),
            **data.stack_targets(examples),
            **self.sentences.batch(sentences),
            "sentences": sentences,
            "key_frame": self.recipe.inputs.frames // 2 if context.group == KEYFRAMES else None,
        }

    def weights(self, context: Context) -> dict[str, float]:
        return dict(self.recipe.objective)

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count clips for the contrastive term, and frames for the others."""
        clips, frames = batch["visible"].shape if "visible" in batch else (0, 0)
        return {term: clips if term == "contrastive" else clips * frames for term, _ in self.recipe.objective}

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Match a query to the object in each decoder layer, and sum the losses of all layers."""
        tracks, sentences = model(batch)
        overlaps = losses.mask_overlaps(tracks, batch["masks"])
        matched = losses.match_costs(tracks, overlaps, batch, dict(self.recipe.objective)).argmin(dim=-1)
        logits = enlarged(losses.masks_of(tracks, matched), batch["masks"].shape[-2:])
        sums = losses.layer_sums(tracks, sentences, matched, logits, batch)
        chosen = losses.of_query(overlaps[-1:, ..., None], losses.best_queries(tracks.logits[-1:]))
        return Outcome(
            {term: sums_by_layer.sum() for term, sums_by_layer in sums.items()},
            {"chosen_dice": (chosen.sum(), chosen.numel())},
        )

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        """Report the losses, J and F of whole videos, and AP and IoU of stills and key frames."""
        segmenter = self.segmenter(model)
        videos, stills = first_rows(evaluation.dataset)
        score_video = partial(metrics.score_video, segmenter, benchmark=_benchmark(evaluation.dataset))
        results = evaluation.losses() | metrics.summarize(_map_scenes(evaluation, videos, score_video))
        answers = _map_scenes(evaluation, stills, partial(still_metrics.answer_sentences, segmenter))
        return results | (still_metrics.summarize(answers) if answers else {})

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        """Draw the masks of evenly spread samples of the dataset's commonest kind."""
        rows = max(self.recipe.kinds_in(evaluation.dataset).values(), key=len, default=())
        parts = evaluation.map(partial(preview_rows, model), rows[:: max(1, len(rows) // count)][:count])
        return sheet([row for _, part in parts for row in part]) if parts else None

    def segmenter(self, model: VideoSeg) -> Segmenter:
        """Wrap a whole model for inference, with the recipe's settings."""
        return Segmenter(model, self.sentences, self.recipe.inference)

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Segment a video or pictures for the given sentences, or write a submission for a dataset."""
        out = options.out
        segmenter = self.segmenter(model)
        with output_folder(out, ".segmentation", options.overwrite, team) as scratch:
            if options.video:
                rows = team.once(
                    partial(segment_clip, segmenter, self.recipe.inputs, options.video, options.text, scratch)
                )
                return [row | {"masks": str(out / row["masks"])} for row in rows]
            if options.image:
                rows = team.once(
                    partial(
                        segment_images, segmenter, self.recipe.inputs, options.image, options.text, scratch
                    )
                )
                return [row | {"mask": str(out / row["mask"])} for row in rows]

            evaluation = open_data(options.data)
            _require_sentences(evaluation.dataset)
            benchmark = _benchmark(evaluation.dataset)
            videos, stills = first_rows(evaluation.dataset)
            files = _map_scenes(evaluation, videos, partial(submission_files, segmenter, benchmark=benchmark))
            answers = _map_scenes(evaluation, stills, partial(still_metrics.answer_sentences, segmenter))
            team.once(partial(write_submission, files, answers, benchmark, scratch))
            return [{"out": str(out), "masks": len(files) + len(answers)}]


def _map_scenes(
    evaluation: Evaluation, rows: list[int], function: Callable[[Scene], Iterable[Item]]
) -> list[Item]:
    """Apply `function` to the scene that starts at each row, on some rank, and join all that it gives."""
    parts = evaluation.map(
        lambda batch: list(function(batch["scene"])), rows, Context(training=False, group=VIDEOS)
    )
    return list(chain.from_iterable(part for _, part in parts))


def _benchmark(dataset: Dataset) -> str | None:
    return dataset.manifest.attributes.get("benchmark")


def _require_sentences(dataset: Dataset) -> None:
    if "caption" not in dataset.manifest.fields:
        raise UserError(f"{dataset.path}: no sample has a caption, which says what to segment")


ENGINE = VideoSegEngine
