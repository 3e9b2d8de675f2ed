"""The objectives that answer a question with one output: a word, an option's digit, or a class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import BadSample
from data_tools.reader import Dataset, Sample
from ds_train.engines.video_text import fields, losses
from ds_train.engines.video_text.config import MAX_OPTIONS, VideoTextRecipe
from ds_train.engines.video_text.objectives.base import Objective
from ds_train.engines.video_text.texts import UNMASKED, Texts
from ds_train.task import Batch, Context, Outcome


class Prompt(NamedTuple):
    """A text with one [MASK].

    Attributes:
        tokens: Its token ids.
        label: The token that belongs at the [MASK], or `UNMASKED` if no single one does.
        allowed: The tokens that an answer is chosen from, if it is not chosen from all.
    """

    tokens: np.ndarray
    label: int = UNMASKED
    allowed: Sequence[int] = ()


def _batch_of(prompts: list[Prompt], texts: Texts) -> Batch:
    """Pad prompts, and add `masked_at` and `mlm_labels`, both [prompts]."""
    batch = texts.batch([prompt.tokens for prompt in prompts])
    return batch | {
        "masked_at": (batch["tokens"].flatten() == texts.mask).nonzero()[:, 0],
        "mlm_labels": torch.tensor([prompt.label for prompt in prompts]),
    }


class OpenQa(Objective):
    """Open-ended QA and filling in a blank: the MLM head says the answer at a [MASK]."""

    term = "open_qa"
    fills_masks = True

    def __init__(self, recipe: VideoTextRecipe, texts: Texts) -> None:
        super().__init__(recipe, texts)
        self._listed: dict[str, list[int]] = {}

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Prompt:
        question = fields.required_text(sample, "question")
        tokens = self.texts.question(question, self.recipe.text_tokens_of(context.group))
        label = self.texts.single_token(fields.answer_of(sample))
        return Prompt(tokens, label, () if context.training else self._listed_tokens(sample.dataset))

    def _listed_tokens(self, dataset: Dataset) -> list[int]:
        """Return the tokens of the dataset's answers, of those that are one token."""
        key = dataset.manifest.fingerprint
        if key not in self._listed:
            tokens = map(self.texts.single_token, dataset.manifest.attributes.get("answers") or ())
            self._listed[key] = sorted(set(tokens) - {UNMASKED})
        return self._listed[key]

    def collate(self, examples: list[Prompt], rng: np.random.Generator) -> Batch:
        """Evaluation, whose batches come from one dataset, adds its answers' tokens as `listed`."""
        batch = _batch_of(examples, self.texts)
        return batch | {"listed": torch.tensor(examples[0].allowed)} if examples[0].allowed else batch

    def losses(self, outputs: dict[str, Tensor], batch: Batch) -> Outcome:
        """An answer of several tokens trains nothing, and counts as wrong."""
        logits = outputs["mlm"]
        labels = batch["mlm_labels"]
        rankings = {"open_qa": logits}
        if "listed" in batch:
            bias = torch.full_like(logits[0], -torch.inf).index_fill(0, batch["listed"], 0)
            rankings["open_qa_listed"] = logits + bias
        measures: dict[str, Any] = {}
        for name, ranked in rankings.items():
            measures[f"{name}_accuracy"] = (losses.within_top(ranked, labels, 1), len(labels))
            measures[f"{name}_top5"] = (losses.within_top(ranked, labels, 5), len(labels))
        return Outcome({self.term: losses.cross_entropy_sum(logits, labels)}, measures)


class Choice(Objective):
    """Multiple choice: the text lists the options, and the MLM head says the digit of the right one."""

    term = "choice"
    fills_masks = True

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Prompt:
        question = str(sample.fields.get("question") or "")
        length = self.recipe.text_tokens_of(context.group)
        return self.example(question, fields.options_of(sample), length, fields.right_option(sample))

    def example(self, question: str, options: Sequence[str], length: int, right: int = 0) -> Prompt:
        """Word a question with its options, of which the one numbered `right` is the answer."""
        if len(options) > MAX_OPTIONS:
            raise BadSample(f"the sample has {len(options)} options, and a digit names only {MAX_OPTIONS}")
        digits = [self.texts.id_of(str(number)) for number in range(len(options))]
        return Prompt(self.texts.choice(question, options, length), digits[right], digits)

    def collate(self, examples: list[Prompt], rng: np.random.Generator) -> Batch:
        counts = torch.tensor([len(prompt.allowed) for prompt in examples])
        digits = max((prompt.allowed for prompt in examples), key=len)
        return _batch_of(examples, self.texts) | {
            "digits": torch.tensor(digits),
            "is_option": torch.arange(len(digits)) < counts[:, None],
            "own": torch.tensor([prompt.allowed.index(prompt.label) for prompt in examples]),
        }

    def scores(self, outputs: dict[str, Tensor], batch: Batch) -> Tensor:
        """Return the logits of the options' digits, [videos, options]. Those that fill a row get -inf."""
        logits = outputs["mlm"].index_select(1, batch["digits"]).float()
        return logits.masked_fill(~batch["is_option"], -torch.inf)

    def losses(self, outputs: dict[str, Tensor], batch: Batch) -> Outcome:
        own = batch["own"]
        return Outcome(
            {self.term: losses.cross_entropy_sum(outputs["mlm"], batch["mlm_labels"])},
            {"choice_accuracy": (losses.matched(self.scores(outputs, batch), own), len(own))},
        )


class ClassifierQa(Objective):
    """QA as classification: the matching head has an output for each of the dataset's answers."""

    term = "qa"

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        question = fields.required_text(sample, "question")
        answer = sample.fields.get("answer", -1)
        is_listed = answer in range(len(sample.dataset.manifest.attributes.get("answers") or ()))
        tokens = self.texts.encode(question, self.recipe.text_tokens_of(context.group))
        return tokens, answer if is_listed else -1

    def collate(self, examples: list[Any], rng: np.random.Generator) -> Batch:
        tokens, answers = zip(*examples, strict=True)
        own_question = torch.arange(len(tokens))[:, None]
        return self.texts.batch(tokens) | {"candidates": own_question, "answers": torch.tensor(answers)}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {self.term: int((batch["answers"] >= 0).sum())}

    def losses(self, outputs: dict[str, Tensor], batch: Batch) -> Outcome:
        """An answer outside the model's list trains nothing, and counts as wrong."""
        logits = outputs["match"][:, 0]
        answers = batch["answers"]
        accuracy = (losses.correct(logits, answers), len(answers))
        return Outcome({self.term: losses.cross_entropy_sum(logits, answers)}, {"accuracy": accuracy})
