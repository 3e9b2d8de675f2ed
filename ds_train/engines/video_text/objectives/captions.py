"""The captioning objective: masked words, each of which sees the video and the words before it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.reader import Sample
from ds_train.engines.video_text import fields, losses
from ds_train.engines.video_text.objectives.base import Objective
from ds_train.engines.video_text.texts import UNMASKED, mask_words, mlm_targets
from ds_train.task import Batch, Context, Outcome


class Captioning(Objective):
    """Predicts some of a caption's tokens, or with `objective.every_token` all of them."""

    term = "caption"
    fills_masks = True

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        caption = fields.required_text(sample, "caption")
        tokens = self.texts.encode(caption, self.recipe.text_tokens_of(context.group))
        objective = self.recipe.objective
        if objective.every_token:
            return tokens[:-1], np.where(tokens == self.texts.unknown, UNMASKED, tokens)[1:]
        return mask_words(tokens, objective.mask_probability, self.texts, rng, with_end=True)

    def collate(self, examples: list[Any], rng: np.random.Generator) -> Batch:
        """Give each token a causal mask. Padding comes last, so no real token sees it.

        With `every_token`, the unmasked text is followed by a [MASK] for each position after [CLS]. Each sees
        the true tokens before its position, and no other [MASK], exactly as in decoding.
        """
        tokens, labels = zip(*examples, strict=True)
        batch = self.texts.batch(tokens)
        length = batch["tokens"].shape[1]
        if self.recipe.objective.every_token:
            batch["tokens"] = torch.nn.functional.pad(batch["tokens"], (0, length), value=self.texts.mask)
            batch["positions"] = torch.cat([batch["positions"], batch["positions"] + 1], dim=1)
            labels = tuple(np.concatenate([np.full(length, UNMASKED), row]) for row in labels)
        (positions,) = batch["positions"]
        columns = torch.arange(len(positions))
        sees = ((positions < positions[:, None]) & (columns < length)) | (columns == columns[:, None])
        batch["text_mask"] = sees.repeat(len(tokens), 1, 1)
        return batch | mlm_targets(labels, 1, len(positions))

    def weights(self) -> dict[str, float]:
        return {self.term: self.recipe.objective.caption_weight}

    def losses(self, outputs: dict[str, Tensor], batch: Batch) -> Outcome:
        labels = batch["mlm_labels"]
        return Outcome(
            {self.term: losses.cross_entropy_sum(outputs["mlm"], labels)},
            {"caption_token_accuracy": (losses.correct(outputs["mlm"], labels), len(labels))},
        )
