"""The video-text engine: pretraining with MLM and VTM, and fine-tuning for retrieval or QA."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from ds_train.engines.video_text import assets, convert_weights, data, losses
from ds_train.engines.video_text.config import PredictOptions, VideoTextRecipe
from ds_train.engines.video_text.metrics import retrieval_metrics
from ds_train.engines.video_text.model import VideoText
from ds_train.engines.video_text.retrieval import match_every_video
from ds_train.engines.video_text.text import KEY, Texts
from ds_train.frozen import usual_values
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
from ds_train.toolkit.models import video_swin


class VideoTextEngine(Engine[VideoTextRecipe]):
    predict_options = PredictOptions

    def __init__(self, recipe: VideoTextRecipe, folder: Path) -> None:
        super().__init__(recipe, folder)
        self.kind = recipe.objective.kind
        self.text_field = "question" if self.kind == "qa" else "caption"
        self.unified = recipe.model.variant == "unified" and self.kind != "qa"
        self.bert = assets.read_bert_config(folder, recipe.model.text.dropout)
        self.texts = Texts(folder, recipe.inputs.text_tokens, self.unified)
        self.answers = assets.read_answers(folder) if self.kind == "qa" else []
        self.verdicts = (self.texts.id_of("true"), self.texts.id_of("false")) if self.unified else (0, 0)
        if recipe.inputs.text_tokens > (limit := self.bert.max_position_embeddings - self.unified):
            raise UserError(
                f"inputs.text_tokens is {recipe.inputs.text_tokens}, but this BERT has room for {limit}"
            )

    @classmethod
    def write_assets(cls, recipe: VideoTextRecipe, origins: Origins, folder: Path) -> None:
        assets.write_assets(recipe, origins.datasets, folder, origins.inherited)

    def build_model(self) -> VideoText:
        has_mlm_head = self.kind == "pretrain" or self.unified
        match_outputs = 0 if self.unified else len(self.answers) or 1
        return VideoText(self.recipe.model.video, self.bert, has_mlm_head, match_outputs)

    def initialize(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        if name.endswith("weight") and tensor.ndim > 1:
            tensor.normal_(0.0, self.recipe.model.init_std or tensor[0].numel() ** -0.5, generator=generator)
        else:
            usual_values(name, tensor, generator)

    def pretrained(self) -> list[WeightFile]:
        model = self.recipe.model
        if model.weights:
            return [WeightFile("model.weights", model.weights, ("",), convert_weights.from_lavender)]
        files = []
        if model.video.weights:
            convert = partial(video_swin.from_published, prefix="video.swin.")
            files.append(WeightFile("model.video.weights", model.video.weights, ("video.swin.",), convert))
        if model.text.pretrained:
            path = pretrained_weights(KEY, model.text.pretrained)
            files.append(WeightFile(KEY, path, ("text.", "fusion.", "mlm_head."), convert_weights.from_bert))
        return files

    def parameter_group(self, name: str) -> ParameterGroup:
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
        if self.text_field not in dataset.manifest.fields:
            raise UserError(
                f"{dataset.path}: no sample has a {self.text_field}; pack or index it with --captions, "
                f"or with --field {self.text_field}=..."
            )
        if self.kind == "qa" and assets.answers_of(dataset) != self.answers:
            raise UserError(f"{dataset.path}: its list of answers differs from the model's")

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> data.Example:
        clips = data.load_clips(sample, self.recipe.inputs, rng, context.training)
        text, answer = sample.fields.get(self.text_field), sample.fields.get("answer", -1)
        if not text and self.text_field in sample.dataset.manifest.fields:  # `predict` accepts frames alone.
            raise BadSample(f"the sample has no {self.text_field}")
        if not isinstance(text, str | None):
            raise BadSample(f"the sample's {self.text_field} is not text")
        probability = self.recipe.objective.mask_probability if self.kind == "pretrain" else 0.0
        tokens, labels = data.mask_words(self.texts.encode(text or ""), probability, self.texts, rng)
        return data.Example(clips, tokens, labels, answer if answer in range(len(self.answers)) else -1)

    def collate(self, examples: list[data.Example], rng: np.random.Generator, context: Context) -> Batch:
        batch = data.stack_frames(examples) | self.texts.batch([example.tokens for example in examples])
        each = torch.arange(len(examples))
        if self.kind == "qa":
            return batch | {
                "candidates": each[:, None],
                "answers": torch.tensor([one.answer for one in examples]),
            }
        if self.kind == "retrieval":
            return batch | {"candidates": each.repeat(len(each), 1), "own": each}
        objective = self.recipe.objective
        candidates = data.draw_candidates(len(each), objective.candidates if objective.vtm_weight else 1, rng)
        targets = data.mlm_targets(
            [one.labels for one in examples], candidates.shape[1], batch["tokens"].shape[1]
        )
        return batch | targets | {"candidates": candidates, "own": torch.zeros_like(each)}

    def weights(self, context: Context) -> dict[str, float]:
        objective = self.recipe.objective
        return (
            {"mlm": objective.mlm_weight, "vtm": objective.vtm_weight}
            if self.kind == "pretrain"
            else {self.kind: 1.0}
        )

    def counts(self, batch: Batch) -> dict[str, float]:
        if self.kind == "qa":
            return {"qa": int((batch["answers"] >= 0).sum())}
        videos, candidates = batch["candidates"].shape
        matches = videos * candidates if self.unified else videos * (candidates > 1)
        return (
            {"mlm": len(batch["mlm_labels"]), "vtm": matches}
            if self.kind == "pretrain"
            else {"retrieval": matches}
        )

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        outputs = model(batch)
        if self.kind == "qa":
            # An answer outside the model's list trains nothing, and counts as wrong.
            logits, answers = outputs["match"][:, 0], batch["answers"]
            accuracy = (losses.correct(logits, answers), len(answers))
            return Outcome({"qa": losses.cross_entropy_sum(logits, answers)}, {"accuracy": accuracy})

        scores = self._scores(outputs["match"])
        own = batch["own"]
        temperature = self.recipe.objective.temperature
        if self.unified:
            matching = losses.verdict_sum(outputs["match"], own, *self.verdicts)
        else:
            matching = (losses.retrieval_sum if self.kind == "retrieval" else losses.matching_sum)(
                scores, own, temperature
            )
        has_negatives = scores.shape[1] > 1
        measures: dict[str, Any] = {
            "vtm_accuracy": (losses.matched(scores, own) * has_negatives, len(own) * has_negatives)
        }
        if self.kind == "retrieval":
            return Outcome({"retrieval": matching}, measures)
        logits, labels = outputs["mlm"], batch["mlm_labels"]
        measures["mlm_accuracy"] = (losses.correct(logits, labels), len(labels))
        return Outcome({"mlm": losses.cross_entropy_sum(logits, labels), "vtm": matching}, measures)

    def _scores(self, match: Tensor) -> Tensor:
        return losses.verdict_score(match, *self.verdicts) if self.unified else match[..., 0].float()

    def evaluate(self, model: Any, evaluation: Evaluation) -> dict[str, float]:
        if self.kind != "retrieval":
            return evaluation.losses()
        dataset = evaluation.dataset
        samples = dataset.samples(range(len(dataset)), fields_only=True)
        captions = {sample.row: text for sample in samples if (text := assets.text_of(sample, "caption"))}
        videos, scores = match_every_video(
            model, self.texts, list(captions.values()), evaluation, self._scores
        )
        column = {dataset[row].record: at for at, row in enumerate(videos)}
        own = np.array([column.get(dataset[row].record, -1) for row in captions])
        return retrieval_metrics(scores.T[own >= 0], own[own >= 0])

    def predict(
        self, model: Any, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """The videos that best match a sentence. A QA model answers it for each video instead."""
        evaluation = open_data(options.data)
        read = partial(torch.argmax, dim=-1) if self.kind == "qa" else self._scores
        videos, results = match_every_video(model, self.texts, [options.text], evaluation, read)
        order = (
            range(len(videos))
            if self.kind == "qa"
            else np.argsort(-results[:, 0], kind="stable")[: options.top]
        )
        for rank, at in enumerate(order, 1):
            fields, result = evaluation.dataset[videos[at]].fields, results[at, 0].item()
            if self.kind == "qa":
                yield {"id": fields["id"], "answer": self.answers[result]}
            else:
                yield {
                    "rank": rank,
                    "id": fields["id"],
                    "score": round(result, 4),
                    "caption": fields.get("caption"),
                }


ENGINE = VideoTextEngine
