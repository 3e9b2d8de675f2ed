"""The video-text engine. It encodes the videos, and leaves their texts and losses to the objectives."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.bert.configuration_bert import BertConfig

from data_tools.errors import UserError
from data_tools.reader import Dataset, Sample
from ds_train.engines.video_text import assets, convert_weights, data, metrics, previews, quick_init
from ds_train.engines.video_text.config import TEXT_FIELDS, PredictOptions, VideoTextRecipe
from ds_train.engines.video_text.model import VideoText
from ds_train.engines.video_text.objectives import OBJECTIVES
from ds_train.engines.video_text.predict import predict
from ds_train.engines.video_text.predictor import Predictor
from ds_train.engines.video_text.texts import Texts
from ds_train.frozen import usual_values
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
from ds_train.toolkit.models import video_swin
from ds_train.toolkit.weight_files import pretrained_weights

log = logging.getLogger(__name__)


class VideoTextEngine(Engine[VideoTextRecipe]):
    """Trains and uses the video-text model, for the objectives that `objective.kind` names."""

    predict_options = PredictOptions

    def __init__(self, recipe: VideoTextRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        kinds = recipe.objective.kind
        self.unified = recipe.model.variant == "unified" and "qa" not in kinds
        self.bert: Any = BertConfig(**assets.BERT.config_arguments(folder, recipe.model.text.dropout))
        self.texts = Texts(folder, recipe.inputs.text_tokens, unified=self.unified)
        self.answers = assets.read_answers(folder) if "qa" in kinds else []
        self.objectives = {kind: OBJECTIVES[kind](recipe, self.texts) for kind in kinds}
        self._check_lengths()

    def _check_lengths(self) -> None:
        """Refuse texts that are longer than BERT has positions for."""
        recipe = self.recipe
        limit = self.bert.max_position_embeddings - (1 if self.unified else 0)
        limits = {"inputs.text_tokens": (recipe.inputs.text_tokens, limit)}
        for entry in recipe.objective.datasets:
            limits[f"the text_tokens of {entry.name}"] = (entry.text_tokens or 0, limit)
        if "caption" in self.objectives:
            limits["inputs.caption_tokens"] = (recipe.inputs.caption_tokens, limit - 1)
        for key, (length, most) in limits.items():
            if length > most:
                raise UserError(f"{key} is {length}, but this BERT has room for {most}")

    @classmethod
    def write_assets(cls, recipe: VideoTextRecipe, origins: Origins, folder: Path) -> None:
        assets.write_assets(recipe, origins, folder)

    def build_model(self) -> VideoText:
        """Build the model with only the heads that the objectives train."""
        objectives = self.objectives.values()
        has_mlm_head = self.unified or any(objective.fills_masks for objective in objectives)
        has_match_head = not self.unified and any(objective.matches for objective in objectives)
        match_outputs = len(self.answers) or int(has_match_head)
        return VideoText(
            self.recipe.model.video, self.bert, has_mlm_head=has_mlm_head, match_outputs=match_outputs
        )

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Draw weight matrices with `model.init_std`, and give the rest BERT's first values."""
        if name.endswith("weight") and tensor.ndim > 1:
            tensor.normal_(0.0, self.recipe.model.init_std or tensor[0].numel() ** -0.5, generator=generator)
        else:
            usual_values(name, tensor, generator)
        if self.recipe.model.quick_init:
            quick_init.adjust(name, tensor, generator)

    def pretrained(self) -> list[WeightFile]:
        """Name the published whole model, or else Video Swin's and BERT's own weights."""
        model = self.recipe.model
        if model.weights:
            return [WeightFile("model.weights", model.weights, ("",), convert_weights.from_lavender)]
        files = []
        if model.video.weights:
            convert = partial(video_swin.from_published, prefix="video.swin.")
            files.append(WeightFile("model.video.weights", model.video.weights, ("video.swin.",), convert))
        if model.text.pretrained:
            path = pretrained_weights(assets.BERT.key, model.text.pretrained)
            files.append(
                WeightFile(
                    assets.BERT.key, path, ("text.", "fusion.", "mlm_head."), convert_weights.from_bert
                )
            )
        return files

    def parameter_group(self, name: str) -> ParameterGroup:
        """Give the backbone its own learning rate, and tie each pretraining head to its loss."""
        # As published: BERT calls its norms LayerNorm and they are exempt, while Swin's decay.
        decay = "bias" not in name and "LayerNorm" not in name
        if name.startswith("video.swin."):
            return ParameterGroup("backbone", self.recipe.model.video.lr_scale, decay)
        has_two_heads = list(self.objectives) == ["pretrain"] and not self.unified
        if has_two_heads and name.startswith(("mlm_head.", "match_head.")):
            return ParameterGroup(
                "rest", decay=decay, terms=("mlm" if name.startswith("mlm_head.") else "vtm",)
            )
        return ParameterGroup("rest", decay=decay)

    def check_dataset(self, dataset: Dataset) -> None:
        """Refuse a dataset without its objectives' texts, or with other answers than the model's."""
        for kind in self.recipe.objectives_of(self.recipe.group_in(dataset)):
            field = TEXT_FIELDS[kind]
            for needed in (field,) if field == "caption" else (field, "answer"):
                if needed not in dataset.manifest.fields:
                    raise UserError(
                        f"{dataset.path}: no sample has {'an' if needed[0] in 'ao' else 'a'} {needed}, which "
                        f"{kind} needs; pack or index it with --captions, or with --field {needed}=..."
                    )
        if self.answers and assets.answers_of(dataset) != self.answers:
            raise UserError(f"{dataset.path}: its list of answers differs from the model's")

    def start_training(self, datasets: Sequence[Dataset]) -> None:
        """Warn of objectives that no training set has the texts for."""
        trained = {
            kind for dataset in datasets for kind in self.recipe.objectives_of(self.recipe.group_in(dataset))
        }
        for kind in self.objectives:
            if kind not in trained:
                log.warning("no training set is for %s, so it is only evaluated", kind)

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> data.Example:
        """Decode a sample's clips, and have each objective of its group prepare a text."""
        clips = data.load_clips(sample, self.recipe.inputs, rng, training=context.training)
        kinds = self.recipe.objectives_of(context.group)
        return data.Example(
            clips, {kind: self.objectives[kind].prepare(sample, rng, context) for kind in kinds}
        )

    def frames_needed(self, sample: Sample, rng: np.random.Generator, context: Context) -> list[int]:
        """Name the frames that `prepare` will decode."""
        clips = data.pick_clips(sample, self.recipe.inputs, rng, training=context.training)
        return [frame for clip in clips for frame in clip]

    def collate(self, examples: list[data.Example], rng: np.random.Generator, context: Context) -> Batch:
        """Stack the frames, and under `texts` a batch for each objective."""
        texts = {
            kind: self.objectives[kind].collate([example.texts[kind] for example in examples], rng)
            for kind in self.recipe.objectives_of(context.group)
        }
        return data.stack_frames(examples) | {"texts": texts}

    def weights(self, context: Context) -> dict[str, float]:
        weights = {}
        for kind in self.recipe.objectives_of(context.group):
            weights.update(self.objectives[kind].weights())
        return weights

    def counts(self, batch: Batch) -> dict[str, float]:
        counts = {}
        for kind, texts in batch["texts"].items():
            counts.update(self.objectives[kind].counts(texts))
        return counts

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Sum each objective's losses over a micro-batch, and measure its accuracies."""
        outputs = model(batch)
        outcome = Outcome({})
        for kind, texts in batch["texts"].items():
            part = self.objectives[kind].losses(outputs[kind], texts)
            outcome.sums.update(part.sums)
            outcome.measures.update(part.measures)
        return outcome

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        """Score a dataset on each objective that it has the texts for."""
        kinds = self.recipe.objectives_of(self.recipe.group_in(evaluation.dataset))
        results = {} if kinds == ["retrieval"] else evaluation.losses()
        if "retrieval" in kinds:
            results |= metrics.evaluate_retrieval(self.predictor(model), evaluation)
        if "caption" in kinds:
            results |= metrics.evaluate_captions(self.predictor(model), evaluation)
        return results

    def preview(self, model: Any, evaluation: Evaluation, count: int) -> np.ndarray | None:
        return previews.preview(self.predictor(model), evaluation, count)

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Caption videos, answer a question about each, or find those that best match a sentence."""
        return predict(self.predictor(model), options, open_data, team)

    def predictor(self, model: VideoText) -> Predictor:
        """Pair a whole model with this engine's recipe, tokenizer and answers."""
        return Predictor(model, self.recipe, self.texts, self.answers)


ENGINE = VideoTextEngine
