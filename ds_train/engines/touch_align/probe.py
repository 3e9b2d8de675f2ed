"""A linear classifier on frozen features. Validation data picks its epoch, and test data is scored once."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from data_tools.errors import UserError
from data_tools.packing.values import class_name
from ds_train.task import Batch, Context, Evaluation
from ds_train.util.seeds import derive_seed

KIND = "probe"
_HELD_OUT, _FEWEST_ITEMS = 0.1, 20
_UNLABELLED = (None, "", -1, "-1")


class Labelled(NamedTuple):
    features: Tensor
    labels: list[str]


def run_probe(config: Any, features_of: Callable[[Batch], np.ndarray], test: Evaluation) -> dict[str, float]:
    """`config` is a resolved `Probe`."""
    train = test.over(config.train)
    val = test.over(config.val) if config.val else train
    for one in (train, val, test):
        if config.field not in one.dataset.manifest.fields:
            raise UserError(f"{one.dataset.path}: no sample has a {config.field!r}, which probe.field names")
    if test.dataset.manifest.fingerprint in {one.dataset.manifest.fingerprint for one in (train, val)}:
        raise UserError(
            f"{test.dataset.path}: is the probe's test data, so it cannot be probe.train or probe.val"
        )
    train_rows, val_rows = (_rows(train), _rows(val)) if config.val else _hold_out(train)

    def labelled(evaluation: Evaluation, rows: Sequence[int], epoch: int | None = None) -> Labelled:
        context = Context(epoch is not None, KIND, epoch or 0)
        parts = evaluation.map(lambda batch: (features_of(batch), batch["fields"]), rows, context)
        classes = evaluation.dataset.manifest.attributes.get("classes", []) if config.field == "label" else []
        pairs = [
            (features, _label(config, fields[config.field], classes))
            for _, part in parts
            for features, fields in zip(*part, strict=True)
            if fields.get(config.field) not in _UNLABELLED
        ]
        if not pairs or len({len(features) for features, _ in pairs}) > 1:
            raise UserError(f"{evaluation.dataset.path}: a probe needs labelled samples, all of one kind")
        return Labelled(
            torch.from_numpy(np.stack([features for features, _ in pairs])), [label for _, label in pairs]
        )

    first = labelled(train, train_rows, 0)
    held_out, classifier = labelled(val, val_rows), Classifier(first, config)
    best: tuple[float, int, Any] = (-1.0, 0, None)
    for epoch in range(config.epochs):
        classifier.train_epoch(
            labelled(train, train_rows, epoch) if epoch and config.augment != "off" else first, epoch
        )
        if (accuracy := classifier.accuracy(held_out)) >= best[0]:
            best = (accuracy, epoch + 1, classifier.snapshot())
    scored = classifier.accuracy(labelled(test, _rows(test)), best[2])
    return {"probe/accuracy": scored, "probe/val_accuracy": best[0], "probe/epoch": best[1]}


def _rows(evaluation: Evaluation) -> range:
    return evaluation.dataset.groups.get("stills", range(len(evaluation.dataset)))


def _hold_out(evaluation: Evaluation) -> tuple[list[int], list[int]]:
    """A tenth of the items, or of the samples if there are few items."""
    dataset, rows = evaluation.dataset, np.asarray(_rows(evaluation))
    teams = dataset.rows["item"][rows] if dataset.is_tagged else rows
    teams = teams if len(np.unique(teams)) >= _FEWEST_ITEMS else rows
    names = np.random.default_rng(derive_seed("probe")).permutation(np.unique(teams))
    is_held = np.isin(teams, names[: math.ceil(_HELD_OUT * len(names))])
    return rows[~is_held].tolist(), rows[is_held].tolist()


def _label(config: Any, label: Any, classes: Sequence[str]) -> str:
    """A class's name where it has one, since two datasets may number their classes differently."""
    value = class_name(label)
    name = classes[label] if type(label) is int and 0 <= label < len(classes) else value
    return str(not {value, name}.isdisjoint(map(class_name, config.positive))) if config.positive else name


class Classifier:
    """Two classes share one logit. It trains on the CPU, so that every rank gets the same one."""

    def __init__(self, example: Labelled, config: Any) -> None:
        self._config = config
        self._classes = {name: at for at, name in enumerate(sorted(set(example.labels)))}
        if len(self._classes) < 2:
            raise UserError(f"{config.train}: all its samples are of one class, so there is nothing to probe")
        outputs = 1 if len(self._classes) == 2 else len(self._classes)
        self._weights = [torch.zeros(outputs, example.features.shape[1]), torch.zeros(outputs)]
        groups = [
            {"params": [one.requires_grad_()], "weight_decay": config.weight_decay * (one.ndim > 1)}
            for one in self._weights
        ]
        self._adamw = torch.optim.AdamW(groups, config.lr, fused=True)

    def _logits(self, features: Tensor, weights: Sequence[Tensor]) -> Tensor:
        logits = functional.linear(features, *weights)
        return functional.pad(logits, (1, 0)) if len(self._classes) == 2 else logits

    def _targets(self, data: Labelled) -> Tensor:
        """A class that training lacked is always wrong."""
        return torch.tensor([self._classes.get(label, -1) for label in data.labels])

    @torch.enable_grad()
    def train_epoch(self, data: Labelled, epoch: int) -> None:
        generator, targets = torch.Generator().manual_seed(derive_seed("probe", epoch)), self._targets(data)
        batches = torch.randperm(len(targets), generator=generator).split(self._config.batch)
        for at, rows in enumerate(batches):
            progress = (epoch + at / len(batches)) / self._config.epochs
            for group in self._adamw.param_groups:
                group["lr"] = self._config.lr * (1 + math.cos(math.pi * progress)) / 2
            self._adamw.zero_grad()
            logits = self._logits(data.features[rows], self._weights)
            functional.cross_entropy(logits, targets[rows], ignore_index=-1).backward()
            self._adamw.step()

    def snapshot(self) -> list[Tensor]:
        return [one.detach().clone() for one in self._weights]

    def accuracy(self, data: Labelled, weights: Sequence[Tensor] | None = None) -> float:
        guesses = self._logits(data.features, weights or self._weights).argmax(1)
        return (guesses == self._targets(data)).double().mean().item()
