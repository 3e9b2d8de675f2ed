"""The model's class table, and the row of it that a dataset's label or a user's text stands for."""

import difflib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from data_tools.errors import BadSample, UserError
from data_tools.packing.ids_and_classes import class_name
from data_tools.reader import Dataset, Sample
from ds_train.engines.masked_image.config import MaskedImageRecipe
from ds_train.task import Origins
from ds_train.toolkit.sizes import read_sizes, save_sizes

_FILE = "classes.json"


def names_in(dataset: Dataset) -> list[str]:
    """Return a dataset's class names in the order of its labels, or none if it has only numbers."""
    return dataset.manifest.attributes.get("classes") or []


def check_labelled(dataset: Dataset) -> None:
    """Raise UserError if the dataset has no labels."""
    if "label" not in dataset.manifest.fields:
        raise UserError(
            f"{dataset.path}: no sample has a label; put the pictures in one folder per class, "
            "or pack or index them with --field label=..."
        )


@dataclass(frozen=True)
class Classes:
    """The classes that a generator knows, which are saved among its assets."""

    count: int
    # Empty if the classes are known only by number, as in published weights.
    names: Sequence[str] = ()

    @classmethod
    def choose(cls, recipe: MaskedImageRecipe, origins: Origins) -> "Classes":
        """Choose a new run's classes: those of the model that it starts from, or else the data's.

        With `model.new_classes` they are always the data's. A parent that has only numbers takes the data's
        names, if there are as many.
        """
        names = list(dict.fromkeys(name for dataset in origins.datasets for name in names_in(dataset)))
        numbered = cls(recipe.model.classes)
        from_data = cls(len(names), names) if names else numbered
        if recipe.model.new_classes or not (recipe.init.weights or recipe.model.weights):
            return from_data
        parent = cls.read(origins.inherited) if origins.inherited else numbered
        return from_data if not parent.names and parent.count == from_data.count else parent

    @classmethod
    def read(cls, assets: Path) -> "Classes":
        """Read the classes from a run's assets."""
        return cls(**read_sizes(assets, _FILE, "masked-image generator"))

    def write(self, assets: Path) -> None:
        """Save the classes among a run's assets."""
        save_sizes(assets, _FILE, asdict(self))

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    def check(self, dataset: Dataset) -> None:
        """Raise UserError unless the table has a row for each of the dataset's classes."""
        check_labelled(dataset)
        names = names_in(dataset)
        unknown = [name for name in names if name not in self._rows]
        if self.names and unknown:
            problem = f"the model has no class {unknown[0]!r}"
        elif not self.names and len(names) not in (0, self.count):
            problem = f"it has {len(names)} classes, and the model has {self.count}"
        else:
            return
        raise UserError(
            f"{dataset.path}: {problem}. To fine-tune on other classes, add model.new_classes=true"
        )

    def row_of(self, sample: Sample) -> int:
        """Return the row of a sample's class, or raise BadSample.

        Classes are matched by name where both sides have names, since datasets may number them differently.
        """
        label = sample.fields.get("label")
        names = names_in(sample.dataset)
        count = len(names) or self.count
        if type(label) is not int or not 0 <= label < count:
            raise BadSample(f"its label, {label!r}, is not from 0 to {count - 1}")
        return self._rows[names[label]] if names and self.names else label

    def find(self, query: str | int) -> int:
        """Return the row that a user means by a class name, in any letter case, or else by a number."""
        name = class_name(str(query))
        folded = {known.casefold(): row for known, row in self._rows.items()}
        row = self._rows.get(name, folded.get(name.casefold())) if isinstance(query, str) else None
        if row is None and name.isdecimal() and len(name) < 10 and int(name) < self.count:
            row = int(name)
        if row is None:
            nearest = difflib.get_close_matches(name.casefold(), folded, 1, cutoff=0)
            advice = f"; did you mean {self.names[folded[nearest[0]]]!r}?" if nearest else ""
            raise UserError(f"classes: {query!r} is neither a class nor a number below {self.count}{advice}")
        return row

    def name(self, row: int) -> str:
        """Return a row's class name, or its number if the classes have no names."""
        if row == self.count:
            return "no class"
        return self.names[row] if self.names else str(row)
