"""Ask a trained model about videos: for captions, answers, choices, and how well sentences match."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from ds_train.engines.video_text.config import VideoTextRecipe
from ds_train.engines.video_text.decoding import greedy_captions
from ds_train.engines.video_text.model import VideoText
from ds_train.engines.video_text.objectives import OBJECTIVES
from ds_train.engines.video_text.objectives.matching import ChoiceByMatching, match_scores
from ds_train.engines.video_text.objectives.questions import Choice, ClassifierQa, OpenQa, Prompt
from ds_train.engines.video_text.texts import Texts
from ds_train.task import Batch

_PAIRS_PER_PASS = 128


@dataclass
class Predictor:
    """A whole model in evaluation mode. `video` is always [videos, tokens, width], from `encode_video`.

    Attributes:
        classes: The answers of a model whose head classifies, and otherwise none.
    """

    model: VideoText
    recipe: VideoTextRecipe
    texts: Texts
    classes: Sequence[str]

    def captions(self, video: Tensor) -> list[str]:
        """Describe each video."""
        self._require("caption" in self.recipe.objective.kind, "write captions")
        written = greedy_captions(self.model, video, self.texts, self.recipe.inputs.caption_tokens)
        return [self.texts.decode(tokens) for tokens in written]

    def answers(self, video: Tensor, question: str) -> list[dict[str, Any]]:
        """Give each video's `answer` to a question, or to a sentence with a blank, and its `probability`."""
        rng = np.random.default_rng(0)
        if self.classes:
            examples = [(self.texts.encode(question), -1)] * len(video)
            batch = ClassifierQa(self.recipe, self.texts).collate(examples, rng)
            logits = self.model.read(video, self._on_device(batch))["match"][:, 0]
            return _likeliest(logits, self.classes.__getitem__)
        self._require(self.model.mlm_head is not None, "answer questions")
        prompts = [Prompt(self.texts.question(question, self.texts.length))] * len(video)
        batch = OpenQa(self.recipe, self.texts).collate(prompts, rng)
        logits = self.model.read(video, self._on_device(batch))["mlm"]
        return _likeliest(logits, lambda token: self.texts.decode([token]))

    def choices(self, video: Tensor, question: str, options: Sequence[str]) -> list[dict[str, Any]]:
        """Choose each video's `answer` among options: by its digit if the model learnt to, or by matching."""
        by_digit = "choice" in self.recipe.objective.kind
        # Matching that was trained on captions suits options that are whole descriptions.
        if self._can_match and not (by_digit and question):
            objective: Choice | ChoiceByMatching = ChoiceByMatching(self.recipe, self.texts)
        else:
            self._require(by_digit, "choose among options")
            objective = Choice(self.recipe, self.texts)
        example = objective.example(question, options, self.texts.length)
        batch = self._on_device(objective.collate([example] * len(video), np.random.default_rng(0)))
        scores = objective.scores(self.model.read(video, batch), batch)
        if isinstance(objective, ChoiceByMatching) and not self.texts.unified:
            scores = scores / self.recipe.objective.temperature
        return _likeliest(scores, options.__getitem__)

    def matcher(self, sentences: Sequence[str]) -> Callable[[Tensor], list[np.ndarray]]:
        """Embed sentences once, and return a function that gives each video's scores, as [sentences]."""
        self._require(self._can_match, "match videos with a text")
        model = self.model
        encoded = [self.texts.encode(sentence) for sentence in sentences]
        chunks = []
        for start in range(0, len(encoded), _PAIRS_PER_PASS):
            chunk = self._on_device(self.texts.batch_to_match(encoded[start : start + _PAIRS_PER_PASS]))
            chunks.append((model.encode_text(chunk), chunk["text_mask"]))

        def scores_of(video: Tensor) -> Tensor:
            fused = (model.fusion(video.expand(len(text), -1, -1), text, mask) for text, mask in chunks)
            return torch.cat([match_scores(model.match(pairs), self.texts) for pairs in fused])

        return lambda videos: list(torch.stack([scores_of(video) for video in videos]).cpu().numpy())

    @property
    def _can_match(self) -> bool:
        return any(OBJECTIVES[kind].matches for kind in self.recipe.objective.kind)

    def _require(self, is_able: bool, ability: str) -> None:
        """Refuse what the model's objectives have not taught it."""
        if is_able:
            return
        abilities = {
            "question=...": self.model.mlm_head is not None or bool(self.classes),
            "options=...": self._can_match or "choice" in self.recipe.objective.kind,
            "text=...": self._can_match,
        }
        raise UserError(
            f"a model with objective.kind={','.join(self.recipe.objective.kind)} cannot {ability}; "
            f"it takes {' or '.join(key for key, works in abilities.items() if works)}"
        )

    def _on_device(self, batch: Batch) -> Batch:
        device = next(self.model.parameters()).device
        return {name: tensor.to(device) for name, tensor in batch.items()}


def _likeliest(logits: Tensor, name_of: Callable[[int], str]) -> list[dict[str, Any]]:
    """Name the highest of each row of [videos, answers] logits, and give its probability."""
    probabilities, indices = logits.float().softmax(dim=-1).max(dim=-1)
    return [
        {"answer": name_of(index), "probability": round(probability, 4)}
        for index, probability in zip(indices.tolist(), probabilities.tolist(), strict=True)
    ]
