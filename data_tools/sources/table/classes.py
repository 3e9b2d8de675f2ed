"""Turn a table's `label` or `class` column into numbers."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.packing.ids_and_classes import Classes, class_name, folded
from data_tools.sources.table.columnar import ClassNames

MAX_CLASSES = 1_000_000
_NUMBER = re.compile(r"[-+]?\d{1,15}(\.\d*)?([eE][-+]?\d\d?)?")
# A decimal comma or a list of labels. Neither is a class's name.
_WITH_COMMA = re.compile(r"[-+]?\d+(, ?\d+)+")


class Labels:
    """Number a table's classes, in two passes: call `note` on every row, then `settle`, then `apply`."""

    def __init__(self, table: object) -> None:
        self._table = table
        self._found: dict[str, Counter[str]] = {"label": Counter(), "class": Counter()}
        # The label and the class of the rows that have both.
        self._pairs: set[tuple[str, str]] = set()
        # The names that the files themselves list: for the labels, and for any other column.
        self._listed: dict[str, None] = {}
        self._last_listed: list[str] = []
        self._other_names: ClassNames = {}
        self._column = "label"
        self._are_numbers = False
        self._classes = Classes([])

    def named(self, row: dict[str, Any], class_names: ClassNames) -> dict[str, Any]:
        """Return a row whose label is a name, if its file lists the names of its numbers.

        Without a `label`, the first column that has such names gives one.
        """
        columns = [name for name in class_names if name in row and not isinstance(row[name], list)]
        column = "label" if "label" in row else next(iter(columns), None)
        is_named = column in columns
        self._other_names.update(
            {name: names for name, names in class_names.items() if name != column or not is_named}
        )
        if column is None or not is_named:
            return row
        names = class_names[column]
        if names is not self._last_listed:
            self._listed.update(dict.fromkeys(map(class_name, names)))
            self._last_listed = names
        number = row[column]
        if number not in (None, -1) and not (isinstance(number, int) and 0 <= number < len(names)):
            raise BadSample(f"its {column}, {number!r}, is not one of the file's {len(names):,} classes")
        name = None if number in (None, -1) else names[number]  # Test sets have -1 for "no label".
        return {**row, "label": name} | ({"class": name} if column == "class" else {})

    def note(self, fields: dict[str, Any]) -> None:
        """Note one row's `label` and `class`."""
        names = []
        for column, found in self._found.items():
            if isinstance(fields.get(column), str | int | float):
                names.append(class_name(fields[column]))
                found[names[-1]] += 1
                if len(found) > MAX_CLASSES:
                    raise UserError(
                        f"{self._table}: over {MAX_CLASSES:,} classes; rename with --field NAME={column}"
                    )
        if len(names) == 2 and len(self._pairs) <= MAX_CLASSES:
            self._pairs.add((names[0], names[1]))

    def settle(self, listed: Path | None) -> dict[str, Any]:
        """Decide whether the labels are numbers or names, and return the attributes that name them.

        Args:
            listed: A file or dataset that gives the classes' order, from `--classes`.
        """
        given = self._found["label"]
        self._column = "label" if given else "class"
        # Were one mistyped number to turn them all into names, every label would change.
        numbers = sum(bool(_NUMBER.fullmatch(text) or _WITH_COMMA.fullmatch(text)) for text in given)
        self._are_numbers = not self._listed and 2 * numbers >= len(given) > 0
        if self._listed and not listed:
            self._classes = Classes(list(self._listed))
        elif self._are_numbers and not listed:
            self._classes = Classes(self._names_of_numbers())
        else:
            self._classes = Classes.choose(
                {} if self._are_numbers else self._found[self._column], listed, self._table
            )
        attributes: dict[str, Any] = self._classes.attributes()
        if not attributes and "instances.label" in self._other_names:
            attributes["classes"] = self._other_names.pop("instances.label")
        return attributes | ({"class_names": self._other_names} if self._other_names else {})

    def apply(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a row's fields with `label` as a number, and with `class` if the labels are names."""
        value = fields.get(self._column)
        if not isinstance(value, str | int | float):
            return fields
        name = class_name(value)
        if self._are_numbers:
            if _WITH_COMMA.fullmatch(name):
                raise BadSample(
                    f"the label {name[:60]!r} may be one number or several; write 0.5, or a JSON list"
                )
            if not _NUMBER.fullmatch(name):
                raise BadSample(f"the label {name[:60]!r} is not a number, as the others are")
            label = int(float(name)) if float(name).is_integer() else float(name)
            category = fields.get("class")
            spelt = {"class": self._classes.spelling(category)} if isinstance(category, str) else {}
            return {**fields, **spelt, "label": label}
        number = self._classes.label(name)
        if number is None:
            raise BadSample(f"the class {name[:60]!r} is not among --classes")
        name = self._classes.names[number]
        return {
            **fields,
            "class": name if self._column == "class" else fields.get("class", name),
            "label": number,
        }

    def _names_of_numbers(self) -> list[str]:
        """Return the names in `class`, if it has one for each label from 0, and otherwise none."""
        names = dict(sorted(self._pairs))
        labels = list(map(str, range(len(self._found["label"]))))
        has_one_each = len({(label, folded(name)) for label, name in self._pairs}) == len(names)
        if not has_one_each or names.keys() != set(labels) or len(set(names.values())) < len(names):
            return []
        return [names[label] for label in labels]
