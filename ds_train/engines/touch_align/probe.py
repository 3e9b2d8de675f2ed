"""Train and score a linear probe: a classifier on frozen features.

The validation data picks the best epoch, and the test data is scored once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from data_tools.errors import UserError
from data_tools.packing.ids_and_classes import class_name
from ds_train.task import Batch, Context, Evaluation
from ds_train.toolkit.reproducibility import derive_seed

# The `Context.group` of the probe's batches.
KIND = "probe"
_HELD_OUT_SHARE = 0.1
_FEWEST_ITEMS = 20
_UNLABELLED = (None, "", -1, "-1")


class Labelled(NamedTuple):
    """Features as [samples, width], and each sample's class."""

    features: Tensor
    labels: list[str]


def run_probe(config: Any, features_of: Callable[[Batch], np.ndarray], test: Evaluation) -> dict[str, float]:
    """Train a probe, and report its accuracies and best epoch.

    Args:
        config: The recipe's `probe`, resolved.
        features_of: Gives a batch's features, as [samples, width].
        test: A pass over the test data.
    """
    train = test.over(config.train)
    val = test.over(config.val) if config.val else train
    for split in (train, val, test):
        if config.field not in split.dataset.manifest.fields:
            raise UserError(
                f"{split.dataset.path}: no sample has a {config.field!r}, which probe.field names"
            )
    if test.dataset.manifest.fingerprint in {split.dataset.manifest.fingerprint for split in (train, val)}:
        raise UserError(
            f"{test.dataset.path}: is the probe's test data, so it cannot be probe.train or probe.val"
        )
    train_rows, val_rows = (_rows(train), _rows(val)) if config.val else _hold_out(train)
    extract = partial(_extract_features, config, features_of)

    train_data = extract(train, train_rows, epoch=0)
    val_data = extract(val, val_rows)
    classifier = Classifier(train_data, config)
    best = {"probe/val_accuracy": -1.0}
    for epoch in range(config.epochs):
        if epoch and config.augment != "off":
            train_data = extract(train, train_rows, epoch=epoch)
        classifier.train_epoch(train_data, epoch)
        accuracy = classifier.accuracy(val_data)
        if accuracy >= best["probe/val_accuracy"]:
            best = {"probe/val_accuracy": accuracy, "probe/epoch": epoch + 1}
            best_weights = classifier.snapshot()
    return {"probe/accuracy": classifier.accuracy(extract(test, _rows(test)), best_weights), **best}


def _extract_features(
    config: Any,
    features_of: Callable[[Batch], np.ndarray],
    evaluation: Evaluation,
    rows: Sequence[int],
    epoch: int | None = None,
) -> Labelled:
    """Compute the features of the rows that have a label. With an `epoch`, they get its augmentation."""
    context = Context(training=epoch is not None, group=KIND, epoch=epoch or 0)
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


def _rows(evaluation: Evaluation) -> range:
    """Return the rows of a dataset's stills, or all rows if it has none."""
    return evaluation.dataset.groups.get("stills", range(len(evaluation.dataset)))


def _hold_out(evaluation: Evaluation) -> tuple[list[int], list[int]]:
    """Split off a tenth of the items, or of the samples if items are few. Return both parts' rows."""
    dataset = evaluation.dataset
    rows = np.asarray(_rows(evaluation))
    units = dataset.rows["item"][rows] if dataset.is_tagged else rows
    units = units if len(np.unique(units)) >= _FEWEST_ITEMS else rows
    names = np.random.default_rng(derive_seed("probe")).permutation(np.unique(units))
    is_held = np.isin(units, names[: math.ceil(_HELD_OUT_SHARE * len(names))])
    return rows[~is_held].tolist(), rows[is_held].tolist()


def _label(config: Any, label: Any, classes: Sequence[str]) -> str:
    """Name a sample's class, since two datasets may number theirs differently.

    With `probe.positive`, the classes are "True" and "False".
    """
    value = class_name(label)
    name = classes[label] if type(label) is int and 0 <= label < len(classes) else value
    return str(not {value, name}.isdisjoint(map(class_name, config.positive))) if config.positive else name


@contextmanager
def _one_thread() -> Iterator[None]:
    """Compute on one thread. How many a rank has depends on the layout, and changes the last bits of sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Classifier:
    """A linear classifier that trains on the CPU, so every rank gets the same. Two classes share a logit."""

    def __init__(self, example: Labelled, config: Any) -> None:
        self._config = config
        self._classes = {name: index for index, name in enumerate(sorted(set(example.labels)))}
        if len(self._classes) < 2:
            raise UserError(f"{config.train}: all its samples are of one class, so there is nothing to probe")
        outputs = 1 if len(self._classes) == 2 else len(self._classes)
        weight = torch.zeros(outputs, example.features.shape[1], requires_grad=True)
        bias = torch.zeros(outputs, requires_grad=True)
        self._weights = [weight, bias]
        groups = [
            {"params": [weight], "weight_decay": config.weight_decay},
            {"params": [bias], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, config.lr, fused=True)

    def _logits(self, features: Tensor, weights: Sequence[Tensor]) -> Tensor:
        logits = functional.linear(features, *weights)
        return functional.pad(logits, (1, 0)) if len(self._classes) == 2 else logits

    def _targets(self, data: Labelled) -> Tensor:
        """Number the labels. A class that training lacked gets -1, so it is always wrong."""
        return torch.tensor([self._classes.get(label, -1) for label in data.labels])

    @_one_thread()
    @torch.enable_grad()
    def train_epoch(self, data: Labelled, epoch: int) -> None:
        """Train for one epoch, on a cosine schedule that spans all epochs."""
        generator = torch.Generator().manual_seed(derive_seed("probe", epoch))
        targets = self._targets(data)
        batches = torch.randperm(len(targets), generator=generator).split(self._config.batch)
        for index, rows in enumerate(batches):
            progress = (epoch + index / len(batches)) / self._config.epochs
            for group in self._adamw.param_groups:
                group["lr"] = self._config.lr * (1 + math.cos(math.pi * progress)) / 2
            self._adamw.zero_grad()
            logits = self._logits(data.features[rows], self._weights)
            functional.cross_entropy(logits, targets[rows], ignore_index=-1).backward()
            self._adamw.step()

    def snapshot(self) -> list[Tensor]:
        """Copy the weight and the bias."""
        return [tensor.detach().clone() for tensor in self._weights]

    @_one_thread()
    def accuracy(self, data: Labelled, weights: Sequence[Tensor] | None = None) -> float:
        """Return the share of right answers, with the present weights or a snapshot."""
        guesses = self._logits(data.features, weights or self._weights).argmax(1)
        return (guesses == self._targets(data)).double().mean().item()
