"""The model's class table, and which of its rows a dataset's label or a user's word means."""

import difflib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from data_tools.errors import BadSample, UserError
from data_tools.packing.values import class_name
from data_tools.reader import Dataset, Sample
from data_tools.util.files import read_settings
from ds_train.engines.masked_image.config import MaskedImageRecipe
from ds_train.task import Origins

_FILE = "classes.json"


def names_in(dataset: Dataset) -> list[str]:
    return dataset.manifest.attributes.get("classes") or []


def check_labelled(dataset: Dataset) -> None:
    if "label" not in dataset.manifest.fields:
        raise UserError(
            f"{dataset.path}: no sample has a label; put the pictures in one folder per class, "
            "or pack or index them with --field label=..."
        )


@dataclass(frozen=True)
class Classes:
    count: int
    # Empty if the classes are known only by number, as in published weights.
    names: Sequence[str] = ()

    @classmethod
    def choose(cls, recipe: MaskedImageRecipe, origins: Origins) -> "Classes":
        """A model that starts from another keeps its table, unless `model.new_classes` is set."""
        found = list(dict.fromkeys(name for dataset in origins.datasets for name in names_in(dataset)))
        numbered = cls(recipe.model.classes)
        own = cls(len(found), found) if found else numbered
        if recipe.model.new_classes or not (recipe.init.weights or recipe.model.weights):
            return own
        parent = cls.read(origins.inherited) if origins.inherited else numbered
        return own if not parent.names and parent.count == own.count else parent

    @classmethod
    def read(cls, assets: Path) -> "Classes":
        return cls(**read_settings(assets / _FILE))

    def write(self, assets: Path) -> None:
        (assets / _FILE).write_text(json.dumps(asdict(self)))

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    def check(self, dataset: Dataset) -> None:
        check_labelled(dataset)
        names = names_in(dataset)
        if self.names and (unknown := [name for name in names if name not in self._rows]):
            problem = f"the model has no class {unknown[0]!r}"
        elif not self.names and len(names) not in (0, self.count):
            problem = f"it has {len(names)} classes, and the model has {self.count}"
        else:
            return
        raise UserError(
            f"{dataset.path}: {problem}. To fine-tune on other classes, add model.new_classes=true"
        )

    def row_of(self, sample: Sample) -> int:
        """By name where both sides have names, since two datasets may number the same classes differently."""
        label, names = sample.fields.get("label"), names_in(sample.dataset)
        if type(label) is not int or not 0 <= label < (len(names) or self.count):
            raise BadSample(f"its label, {label!r}, is not from 0 to {(len(names) or self.count) - 1}")
        return self._rows[names[label]] if names and self.names else label

    def find(self, word: str | int) -> int:
        """A name in any letter case, or else a number."""
        name = class_name(str(word))
        folded = {known.casefold(): row for known, row in self._rows.items()}
        row = self._rows.get(name, folded.get(name.casefold())) if isinstance(word, str) else None
        if row is None and name.isdecimal() and len(name) < 10 and int(name) < self.count:
            row = int(name)
        if row is None:
            nearest = difflib.get_close_matches(name.casefold(), folded, 1, cutoff=0)
            advice = f"; did you mean {self.names[folded[nearest[0]]]!r}?" if nearest else ""
            raise UserError(f"classes: {word!r} is neither a class nor a number below {self.count}{advice}")
        return row

    def name(self, row: int) -> str:
        return self.names[row] if self.names else str(row)
