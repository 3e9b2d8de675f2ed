"""The objectives that score pairs of a video and a text: pretraining, retrieval and choice by matching."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_tools.reader import Sample
from ds_train.engines.video_text import fields, losses
from ds_train.engines.video_text.objectives.base import Objective
from ds_train.engines.video_text.texts import Texts, mask_words, mlm_targets
from ds_train.task import Batch, Context, Outcome


def match_scores(match: Tensor, texts: Texts) -> Tensor:
    """Reduce the model's match logits, [..., outputs], to one score for each pair."""
    if texts.unified:
        return losses.verdict_score(match, texts.id_of("true"), texts.id_of("false"))
    return match[..., 0].float()


def draw_candidates(size: int, count: int, rng: np.random.Generator) -> Tensor:
    """Draw the texts to pair with each of a micro-batch's `size` videos.

    Returns:
        [size, at most `count`]: the index of the video's own text, and then of distinct others.
    """
    offsets = 1 + rng.random((size, size - 1)).argsort(axis=1)[:, : count - 1]
    return torch.from_numpy((np.arange(size)[:, None] + np.pad(offsets, ((0, 0), (1, 0)))) % size)


class Caption(NamedTuple):
    """A caption's tokens, and what tells its video from all others."""

    tokens: np.ndarray
    video: tuple[str, int]


def hardest_candidates(captions: Sequence[Caption], count: int, rng: np.random.Generator) -> Tensor:
    """Pair each video with its own caption, and with those that share most words with that one.

    Captions of the same video, or with the very same words, are probably true, and so come last.

    Returns:
        [videos, at most `count`], as `draw_candidates` does.
    """
    words = np.unique(np.concatenate([caption.tokens for caption in captions]))
    has_word = np.zeros((len(captions), len(words)), np.int32)
    for row, caption in zip(has_word, captions, strict=True):
        row[np.searchsorted(words, caption.tokens)] = 1
    shared = has_word @ has_word.T
    overlap = shared / (shared.diagonal()[:, None] + shared.diagonal() - shared)
    is_same_video = np.array([[one.video == other.video for other in captions] for one in captions])
    overlap[is_same_video | (overlap == 1)] = -1
    np.fill_diagonal(overlap, 2)
    return torch.from_numpy(np.lexsort((rng.random(overlap.shape), -overlap))[:, :count].copy())


class Matching(Objective):
    """An objective whose batches have `candidates` for each video, of which `own` is the right one."""

    matches = True

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count the unified variant's pairs, or else the videos that have negatives."""
        videos, candidates = batch["candidates"].shape
        if self.texts.unified:
            return {self.term: int(batch["is_pair"].sum()) if "is_pair" in batch else videos * candidates}
        return {self.term: videos if candidates > 1 else 0}

    def scores(self, outputs: dict[str, Tensor], batch: Batch) -> Tensor:
        """Score each video's candidates, as [videos, candidates]. Those that only fill a row get -inf."""
        scores = match_scores(outputs["match"], self.texts)
        return scores.masked_fill(~batch["is_pair"], -torch.inf) if "is_pair" in batch else scores

    def matching(self, outputs: dict[str, Tensor], batch: Batch) -> tuple[Tensor, tuple[Tensor, int]]:
        """Return the sum of the matching loss, and the accuracy as a ratio."""
        scores = self.scores(outputs, batch)
        own = batch["own"]
        if self.texts.unified:
            true, false = map(self.texts.id_of, ("true", "false"))
            total = losses.verdict_sum(outputs["match"], own, true, false, batch.get("is_pair"))
        else:
            total = self._ranking_sum(scores, own)
        has_negatives = scores.shape[1] > 1
        return total, (losses.matched(scores, own), len(own)) if has_negatives else (own.new_zeros(()), 0)

    def _ranking_sum(self, scores: Tensor, own: Tensor) -> Tensor:
        return losses.matching_sum(scores, own, self.recipe.objective.temperature)


class Pretraining(Matching):
    """Masked language modelling, and matching each video with its masked caption among a few others."""

    term = "vtm"
    fills_masks = True

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        caption = fields.required_text(sample, "caption")
        tokens = self.texts.encode(caption, self.recipe.text_tokens_of(context.group))
        return mask_words(tokens, self.recipe.objective.mask_probability, self.texts, rng)

    def collate(self, examples: list[Any], rng: np.random.Generator) -> Batch:
        tokens, labels = zip(*examples, strict=True)
        objective = self.recipe.objective
        batch = self.texts.batch_to_match(tokens)
        candidates = draw_candidates(len(tokens), objective.candidates if objective.vtm_weight else 1, rng)
        targets = mlm_targets(labels, candidates.shape[1], batch["tokens"].shape[1])
        return batch | targets | {"candidates": candidates, "own": torch.zeros_like(candidates[:, 0])}

    def weights(self) -> dict[str, float]:
        return {"mlm": self.recipe.objective.mlm_weight, "vtm": self.recipe.objective.vtm_weight}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"mlm": len(batch["mlm_labels"])} | super().counts(batch)

    def losses(self, outputs: dict[str, Tensor], batch: Batch) -> Outcome:
        matching, accuracy = self.matching(outputs, batch)
        labels = batch["mlm_labels"]
        return Outcome(
            {"mlm": losses.cross_entropy_sum(outputs["mlm"], labels), "vtm": matching},
            {"vtm_accuracy": accuracy, "mlm_accuracy": (losses.correct(outputs["mlm"], labels), len(labels))},
        )


class Retrieval(Matching):
    """Matching each video with every caption of its micro-batch, or with the hardest few."""

    term = "retrieval"

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Caption:
        caption = fields.required_text(sample, "caption")
        tokens = self.texts.encode(caption, self.recipe.text_tokens_of(context.group))
        return Caption(tokens, (sample.dataset.manifest.fingerprint, sample.record))

    def collate(self, examples: list[Caption], rng: np.random.Generator) -> Batch:
        batch = self.texts.batch_to_match([caption.tokens for caption in examples])
        indices = torch.arange(len(examples))
        if not self.recipe.objective.hard_negatives:
            return batch | {"candidates": indices.repeat(len(indices), 1), "own": indices}
        candidates = hardest_candidates(examples, self.recipe.objective.candidates, rng)
        return batch | {"candidates": candidates, "own": torch.zeros_like(indices)}

    def losses(self, outputs: dict[str, Tensor], batch: Batch) -> Outcome:
        matching, accuracy = self.matching(outputs, batch)
        name = "retrieval_accuracy" if "pretrain" in self.recipe.objective.kind else "vtm_accuracy"
        return Outcome({self.term: matching}, {name: accuracy})

    def _ranking_sum(self, scores: Tensor, own: Tensor) -> Tensor:
        """With all pairs, each caption also has to find its video."""
        if self.recipe.objective.hard_negatives:
            return super()._ranking_sum(scores, own)
        return losses.retrieval_sum(scores, own, self.recipe.objective.temperature)


class ChoiceByMatching(Matching):
    """Multiple choice, by matching the video with each option, after the question if there is one."""

    term = "choice_by_matching"

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        question = str(sample.fields.get("question") or "")
        length = self.recipe.text_tokens_of(context.group)
        return self.example(question, fields.options_of(sample), length, fields.right_option(sample))

    def example(self, question: str, options: Sequence[str], length: int, right: int = 0) -> Any:
        """Return the tokens of each option, and the number of the right one."""
        return [self.texts.statement(question, option, length) for option in options], right

    def collate(self, examples: list[Any], rng: np.random.Generator) -> Batch:
        statements, rights = zip(*examples, strict=True)
        counts = torch.tensor([len(options) for options in statements])
        numbers = torch.arange(int(counts.max()))
        is_pair = numbers < counts[:, None]
        candidates = (counts.cumsum(0) - counts)[:, None] + numbers * is_pair
        batch = self.texts.batch_to_match([tokens for options in statements for tokens in options])
        return batch | {"candidates": candidates, "is_pair": is_pair, "own": torch.tensor(rights)}

    def losses(self, outputs: dict[str, Tensor], batch: Batch) -> Outcome:
        matching, accuracy = self.matching(outputs, batch)
        return Outcome({self.term: matching}, {"choice_by_matching_accuracy": accuracy})
