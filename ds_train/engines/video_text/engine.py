"""The video-text engine: pretraining with MLM and VTM, and fine-tuning for retrieval or QA."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.bert.configuration_bert import BertConfig

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from ds_train.engines.video_text import assets, convert_weights, data, losses
from ds_train.engines.video_text.config import PredictOptions, VideoTextRecipe
from ds_train.engines.video_text.metrics import evaluate_retrieval
from ds_train.engines.video_text.model import VideoText
from ds_train.engines.video_text.predict import best_videos, match_every_video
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


class VideoTextEngine(Engine[VideoTextRecipe]):
    """Trains and uses the video-text model, for the objective that `objective.kind` names."""

    predict_options = PredictOptions

    def __init__(self, recipe: VideoTextRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        self.kind = recipe.objective.kind
        self.text_field = "question" if self.kind == "qa" else "caption"
        self.unified = recipe.model.variant == "unified" and self.kind != "qa"
        self.bert: Any = BertConfig(**assets.BERT.config_arguments(folder, recipe.model.text.dropout))
        self.texts = data.Texts(folder, recipe.inputs.text_tokens, unified=self.unified)
        self.answers = assets.read_answers(folder) if self.kind == "qa" else []
        # The ids of the words with which the unified variant says whether a pair matches.
        self.verdicts = (self.texts.id_of("true"), self.texts.id_of("false")) if self.unified else (0, 0)
        limit = self.bert.max_position_embeddings - (1 if self.unified else 0)
        if recipe.inputs.text_tokens > limit:
            raise UserError(
                f"inputs.text_tokens is {recipe.inputs.text_tokens}, but this BERT has room for {limit}"
            )

    @classmethod
    def write_assets(cls, recipe: VideoTextRecipe, origins: Origins, folder: Path) -> None:
        assets.write_assets(recipe, origins, folder)

    def build_model(self) -> VideoText:
        """Build the model with only the heads that the objective trains."""
        has_mlm_head = self.kind == "pretrain" or self.unified
        match_outputs = 0 if self.unified else len(self.answers) or 1
        return VideoText(
            self.recipe.model.video, self.bert, has_mlm_head=has_mlm_head, match_outputs=match_outputs
        )

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """Draw weight matrices with `model.init_std`, and give the rest BERT's first values."""
        if name.endswith("weight") and tensor.ndim > 1:
            tensor.normal_(0.0, self.recipe.model.init_std or tensor[0].numel() ** -0.5, generator=generator)
        else:
            usual_values(name, tensor, generator)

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
        if self.kind == "pretrain" and not self.unified and name.startswith(("mlm_head.", "match_head.")):
            return ParameterGroup(
                "rest", decay=decay, terms=("mlm" if name.startswith("mlm_head.") else "vtm",)
            )
        return ParameterGroup("rest", decay=decay)

    def check_dataset(self, dataset: Dataset) -> None:
        """Refuse a dataset without texts, or with other answers than the model's."""
        if self.text_field not in dataset.manifest.fields:
            raise UserError(
                f"{dataset.path}: no sample has a {self.text_field}; pack or index it with --captions, "
                f"or with --field {self.text_field}=..."
            )
        if self.kind == "qa" and assets.answers_of(dataset) != self.answers:
            raise UserError(f"{dataset.path}: its list of answers differs from the model's")

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> data.Example:
        """Decode a sample's clips and tokenize its text, masking words in pretraining."""
        clips = data.load_clips(sample, self.recipe.inputs, rng, training=context.training)
        text = sample.fields.get(self.text_field)
        if not text and self.text_field in sample.dataset.manifest.fields:  # `predict` accepts frames alone.
            raise BadSample(f"the sample has no {self.text_field}")
        if not isinstance(text, str | None):
            raise BadSample(f"the sample's {self.text_field} is not text")
        probability = self.recipe.objective.mask_probability if self.kind == "pretrain" else 0.0
        tokens, labels = data.mask_words(self.texts.encode(text or ""), probability, self.texts, rng)
        answer = sample.fields.get("answer", -1)
        return data.Example(clips, tokens, labels, answer if answer in range(len(self.answers)) else -1)

    def collate(self, examples: list[data.Example], rng: np.random.Generator, context: Context) -> Batch:
        """Stack examples, and choose the `candidates`: the texts that each video is fused with.

        QA takes the video's own question, retrieval every text, and pretraining its own and a few others.
        """
        batch = data.stack_frames(examples) | self.texts.batch([example.tokens for example in examples])
        indices = torch.arange(len(examples))
        if self.kind == "qa":
            return batch | {
                "candidates": indices[:, None],
                "answers": torch.tensor([example.answer for example in examples]),
            }
        if self.kind == "retrieval":
            return batch | {"candidates": indices.repeat(len(indices), 1), "own": indices}
        objective = self.recipe.objective
        candidates = data.draw_candidates(
            len(indices), objective.candidates if objective.vtm_weight else 1, rng
        )
        targets = data.mlm_targets(
            [example.labels for example in examples], candidates.shape[1], batch["tokens"].shape[1]
        )
        return batch | targets | {"candidates": candidates, "own": torch.zeros_like(indices)}

    def weights(self, context: Context) -> dict[str, float]:
        if self.kind == "pretrain":
            return {"mlm": self.recipe.objective.mlm_weight, "vtm": self.recipe.objective.vtm_weight}
        return {self.kind: 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count known answers, masked words, and the videos (or the unified variant's pairs) to match."""
        if self.kind == "qa":
            return {"qa": int((batch["answers"] >= 0).sum())}
        videos, candidates = batch["candidates"].shape
        videos_with_negatives = videos if candidates > 1 else 0
        matches = videos * candidates if self.unified else videos_with_negatives
        if self.kind == "pretrain":
            return {"mlm": len(batch["mlm_labels"]), "vtm": matches}
        return {"retrieval": matches}

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Sum the objective's losses over a micro-batch, and measure its accuracies."""
        outputs = model(batch)
        if self.kind == "qa":
            # An answer outside the model's list trains nothing, and counts as wrong.
            logits = outputs["match"][:, 0]
            accuracy = (losses.correct(logits, batch["answers"]), len(logits))
            return Outcome({"qa": losses.cross_entropy_sum(logits, batch["answers"])}, {"accuracy": accuracy})

        scores = self._scores(outputs["match"])
        own = batch["own"]
        if self.unified:
            matching = losses.verdict_sum(outputs["match"], own, *self.verdicts)
        elif self.kind == "retrieval":
            matching = losses.retrieval_sum(scores, own, self.recipe.objective.temperature)
        else:
            matching = losses.matching_sum(scores, own, self.recipe.objective.temperature)
        has_negatives = scores.shape[1] > 1
        measures: dict[str, Any] = {
            "vtm_accuracy": (losses.matched(scores, own), len(own))
            if has_negatives
            else (own.new_zeros(()), 0)
        }
        if self.kind == "retrieval":
            return Outcome({"retrieval": matching}, measures)
        labels = batch["mlm_labels"]
        measures["mlm_accuracy"] = (losses.correct(outputs["mlm"], labels), len(labels))
        return Outcome({"mlm": losses.cross_entropy_sum(outputs["mlm"], labels), "vtm": matching}, measures)

    def _scores(self, match: Tensor) -> Tensor:
        """Reduce the model's match logits, [..., outputs], to one score for each pair."""
        return losses.verdict_score(match, *self.verdicts) if self.unified else match[..., 0].float()

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        if self.kind == "retrieval":
            return evaluate_retrieval(model, self.texts, evaluation, self._scores)
        return evaluation.losses()

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Find the videos that best match a sentence. A QA model answers it for each video instead."""
        evaluation = open_data(options.data)
        readout = partial(torch.argmax, dim=-1) if self.kind == "qa" else self._scores
        rows, results = match_every_video(model, self.texts, [options.text], evaluation, readout)
        if self.kind != "qa":
            return best_videos(evaluation.dataset, rows, results[:, 0], options.top)
        return (
            {"id": evaluation.dataset[row].fields["id"], "answer": self.answers[answer]}
            for row, answer in zip(rows, results[:, 0], strict=True)
        )


ENGINE = VideoTextEngine
