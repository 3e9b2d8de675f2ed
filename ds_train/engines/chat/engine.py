"""The chat engine: next-token prediction on the assistant's part of each conversation."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from ds_train import pretrained
from ds_train.engines.chat import assets, data, previews
from ds_train.engines.chat.config import PACKED_ROWS, ChatRecipe, PredictOptions
from ds_train.engines.chat.conversations import read_conversation, with_marks
from ds_train.engines.chat.model import PACKABLE, ChatModel, can_pack
from ds_train.engines.chat.packing import Packs, pack
from ds_train.engines.chat.predict import answer_prompts, write_answer
from ds_train.engines.chat.templates import Encoded, Template
from ds_train.task import Batch, Context, Engine, Evaluation, OpenData, Origins, Outcome, Team, WeightFile
from ds_train.toolkit.reproducibility import derive_seed

log = logging.getLogger(__name__)

# Marks the assets of `ds-train plan`, which sizes rows of full length and packs no dataset.
_PLANNING = "planning"
_ROWS_PER_TASK = 256


class ChatEngine(Engine[ChatRecipe]):
    """Fine-tunes a transformers model. A prepared sample lists one conversation, or a packed row's."""

    predict_options = PredictOptions

    def __init__(self, recipe: ChatRecipe, assets_folder: Path) -> None:
        super().__init__(recipe, assets_folder)
        self.config = assets.read_config(self.assets)
        self.auto_class = assets.auto_class(self.config)
        self.is_planning = (self.assets / _PLANNING).exists()
        if recipe.packing and not can_pack(self.config):
            raise UserError(
                f"packing=true, but {self.config.model_type} is not known to keep conversations apart. "
                f"These are, with a fixed rotary embedding: {', '.join(PACKABLE)}"
            )
        self.packs_rows = can_pack(self.config) and recipe.packing is not False
        self._packs: dict[str, Packs] = {}
        self._trains_on_images = False

    @classmethod
    def write_assets(cls, recipe: ChatRecipe, origins: Origins, folder: Path) -> None:
        """Save the model's config and tokenizer, and which conversations of each dataset share a row."""
        assets.write_model_assets(recipe, origins, folder)
        if origins.shapes_only:
            (folder / _PLANNING).touch()
            return
        engine = cls(recipe, folder)
        for dataset in origins.datasets:
            engine.check_dataset(dataset)
            if engine.packs_rows:
                engine._pack(dataset).save(engine._packs_file(dataset))

    @cached_property
    def template(self) -> Template:
        """The model's tokenizer or processor, with its chat template."""
        return Template(assets.read_processor(self.assets, self.config, self.recipe.vision.split_images))

    # The model

    def build_model(self) -> nn.Module:
        """Build the transformers model, with its vision tower frozen unless `vision.train` is set."""
        model = pretrained.blank_model(self.auto_class, self.assets)
        tower = model.get_encoder(modality="image")
        if tower is not model and tower is not model.base_model and not self.recipe.vision.train:
            tower.requires_grad_(False).eval()
        compiles = self.recipe.compiles(on_gpu=torch.cuda.is_available())
        return ChatModel(model, chunk_logits=self.recipe.chunk_logits, compiles=compiles)

    def pretrained(self) -> list[WeightFile]:
        """Name the weights of `model`, if there is one."""
        model = self.recipe.model
        return [pretrained.weights_for(self.auto_class, "model", model, self.assets)] if model else []

    # The data

    def check_dataset(self, dataset: Dataset) -> None:
        """Refuse data with nothing to say, images for a model that reads only text, or too long a row."""
        if not {"messages", "text", "caption"} & dataset.manifest.fields.keys():
            raise UserError(f"{dataset.path}: has no messages, text or captions; see `ds-shard pack chat`")
        if _has_images(dataset) and not self.template.sees_images:
            raise UserError(f"{dataset.path}: has images, and the model reads only text")
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if positions and self.recipe.max_length > positions and not self.is_planning:
            raise UserError(
                f"max_length is {self.recipe.max_length}, but the model has {positions} positions"
            )

    def start_training(self, datasets: Sequence[Dataset]) -> None:
        """Read each dataset's packs. A branch with other data or another length has to work them out."""
        self._trains_on_images = any(map(_has_images, datasets))
        if self.packs_rows and not self.is_planning:
            for dataset in datasets:
                file = self._packs_file(dataset)
                self._packs[dataset.manifest.fingerprint] = (
                    Packs.load(file) if file.exists() else self._pack(dataset)
                )

    def training_rows(self, dataset: Dataset) -> Mapping[str, Sequence[int]]:
        """With packing, draw a pack by its first conversation. For a plan, estimate how many there are."""
        if not self.packs_rows:
            return super().training_rows(dataset)
        if not self.is_planning:
            return {PACKED_ROWS: self._packs[dataset.manifest.fingerprint].leaders}  # type: ignore[dict-item]
        mean_length = self._measure(dataset, dataset.spread(_ROWS_PER_TASK))[:, 0].mean()
        return {PACKED_ROWS: range(math.ceil(len(dataset) * mean_length / self.recipe.max_length))}

    def rows_with(self, dataset: Dataset, row: int) -> Sequence[int]:
        """With packing, list every conversation of the pack that this one leads."""
        return self._packs[dataset.manifest.fingerprint].rows_with(row) if self.packs_rows else [row]

    def _packs_file(self, dataset: Dataset) -> Path:
        recipe = self.recipe
        key = derive_seed(dataset.manifest.fingerprint, recipe.run.seed, recipe.max_length)
        return self.assets / f"{assets.PACKS_PREFIX}{key:016x}.npz"

    def _pack(self, dataset: Dataset) -> Packs:
        """Tokenise a whole dataset, pack it, and report what did not fit."""
        tasks = [
            range(len(dataset))[start : start + _ROWS_PER_TASK]
            for start in range(0, len(dataset), _ROWS_PER_TASK)
        ]
        workers = min(self.recipe.data.workers, len(tasks) // 8)
        loader = DataLoader(tasks, None, num_workers=workers, collate_fn=partial(self._measure, dataset))  # type: ignore[arg-type,var-annotated]
        lengths, is_cut, is_bad = np.concatenate(list(loader)).T
        capacity = self.recipe.max_length
        packs = pack(lengths, capacity, derive_seed(self.recipe.run.seed, "packing"))
        log.info(
            "%s: %d conversations fill %d rows of %d tokens to %.1f%%; %d are cut, and %d cannot be used",
            dataset.path,
            len(dataset),
            len(packs.leaders),
            capacity,
            100 * lengths[is_bad == 0].sum() / (capacity * len(packs.leaders)),
            is_cut.sum(),
            is_bad.sum(),
        )
        return packs

    def _measure(self, dataset: Dataset, rows: range) -> np.ndarray:
        """Give each row's length, whether it is cut, and whether it is bad, as [rows, 3].

        A bad one takes a whole row, so that it is left out alone and counted like any bad sample.
        """
        facts = []
        for sample in dataset.samples(rows):
            try:
                encoded = self._encode(sample)
                facts.append((len(encoded.tokens), encoded.is_cut, False))
            except BadSample:
                facts.append((self.recipe.max_length, False, True))
        return np.array(facts, np.int64)

    def _encode(self, sample: Sample) -> Encoded:
        return self.template.encode(read_conversation(sample, self.recipe.prompt), self.recipe.max_length)

    def describe(self, sample: Sample) -> str:
        """Show a sample as the model sees it, with the counted tokens marked."""
        return previews.with_targets_marked(self._encode(sample), self.template.tokenizer)

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> list[Encoded]:
        """Encode a conversation, or all those of the packed row that it leads."""
        first = self._encode(sample)
        if self.is_planning:
            length = self.recipe.max_length
            return [Encoded(np.resize(first.tokens, length), np.arange(length) > 0)]
        if context.group != PACKED_ROWS:
            return [first]
        dataset = sample.dataset
        others = self._packs[dataset.manifest.fingerprint].rows_with(sample.row)[1:]
        return [first, *map(self._encode, dataset.samples(others))]

    def collate(self, examples: list[list[Encoded]], rng: np.random.Generator, context: Context) -> Batch:
        """Join the conversations end to end if the model can keep them apart, and otherwise pad them."""
        conversations = [conversation for example in examples for conversation in example]
        sizes = {
            "samples": len(examples),
            "conversations": len(conversations),
            "tokens": sum(len(conversation.tokens) for conversation in conversations),
            "cut": sum(conversation.is_cut for conversation in conversations),
        }
        if can_pack(self.config):
            return data.end_to_end(conversations) | sizes
        has_images = any(conversation.image_inputs for conversation in conversations)
        if self._trains_on_images and not has_images and not self.is_planning:
            conversations.append(self._blank_image)
        return data.padded(conversations, self.template.tokenizer.eos_token_id or 0) | sizes

    @cached_property
    def _blank_image(self) -> Encoded:
        """A conversation with an image and no target. It makes a rank call the vision tower too."""
        messages = [{"role": "user", "content": ""}, {"role": "assistant", "content": "."}]
        grey = np.full((64, 64, 3), 200, np.uint8)
        encoded = self.template.encode(with_marks(messages, [grey]), max_length=1 << 30)
        return replace(encoded, is_target=np.zeros_like(encoded.is_target))

    # The loss

    def weights(self, context: Context) -> dict[str, float]:
        """Name the one loss term."""
        return {"answer": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        """Count the targets."""
        return {"answer": len(batch["labels"])}

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        """Sum the targets' cross-entropy, and measure the accuracy and how the rows are filled."""
        inputs = batch["inputs"]
        labels = batch["labels"]
        if labels.is_meta and "attention_mask" in inputs:
            # Masks and image positions depend on values, which a dry run lacks. It counts the language model.
            rows, length = inputs["input_ids"].shape
            mask = labels.new_ones((rows, 1, length, length), dtype=torch.bool)
            inputs = {"input_ids": inputs["input_ids"], "attention_mask": mask}
        total, correct = model(inputs, batch["positions"], labels)
        measures = {
            "token_accuracy": (correct, len(labels)),
            "tokens": (torch.tensor(batch["tokens"]), batch["samples"]),
            "cut_conversations": (torch.tensor(batch["cut"]), batch["conversations"]),
        }
        return Outcome({"answer": total}, measures)

    # Using the model

    def evaluate(self, model: nn.Module, evaluation: Evaluation) -> dict[str, float]:
        """Add the perplexity to the losses."""
        metrics = evaluation.losses()
        if "loss" in metrics:
            metrics["perplexity"] = float(torch.tensor(metrics["loss"], dtype=torch.float64).exp())
        return metrics

    def preview(self, model: nn.Module, evaluation: Evaluation, count: int) -> np.ndarray | None:
        """Draw the model's answers to a few questions, beside the true ones."""

        def answer(row: int) -> list[str]:
            sample = evaluation.dataset[row]
            try:
                if self._encode(sample).is_cut:
                    return []
            except BadSample:
                return []
            question, asked, truth = previews.split_question(read_conversation(sample, self.recipe.prompt))
            return [asked, truth, write_answer(model.model, self.template, question, self.recipe.generation)]

        answers = evaluation.team.collect("answers", answer, evaluation.dataset.spread(count), list)
        exchanges = [exchange for exchange in answers if exchange]
        return previews.answer_sheet(exchanges) if exchanges else None

    def predict(
        self, model: nn.Module, options: PredictOptions, open_data: OpenData, team: Team
    ) -> Iterable[dict[str, Any]]:
        """Answer the prompts."""
        return answer_prompts(model.model, self.template, self.recipe, options, team)


def _has_images(dataset: Dataset) -> bool:
    return any(len(rows) for group, rows in dataset.groups.items() if group != "other")


ENGINE = ChatEngine
