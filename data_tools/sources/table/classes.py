"""Turn a table's `label` or `class` column into numbers."""

import re
from pathlib import Path
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.packing.ids_and_classes import class_labels, class_name

MAX_CLASSES = 1_000_000
_NUMBER = re.compile(r"[-+]?\d{1,15}(\.\d*)?([eE][-+]?\d\d?)?")


class Labels:
    """Number a table's classes, in two passes: call `note` on every row, then `settle`, then `apply`."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._found: dict[str, set[str]] = {"label": set(), "class": set()}
        self._column = "label"
        self._are_numbers = False
        self._labels: dict[str, int] = {}

    def note(self, fields: dict[str, Any]) -> None:
        """Note one row's `label` and `class`."""
        for column, found in self._found.items():
            if isinstance(fields.get(column), str | int | float):
                found.add(class_name(fields[column]))
                if len(found) > MAX_CLASSES:
                    raise UserError(
                        f"{self._table}: over {MAX_CLASSES:,} classes; rename with --field NAME={column}"
                    )

    def settle(self, listed: Path | None) -> dict[str, list[str]]:
        """Decide whether the labels are numbers or names. For names, return the `classes` attribute.

        Args:
            listed: A file or dataset that gives the classes' order, from `--classes`.
        """
        given = self._found["label"]
        self._column = "label" if given else "class"
        # Were one mistyped number to turn them all into names, every label would change.
        self._are_numbers = 2 * sum(bool(_NUMBER.fullmatch(text)) for text in given) >= len(given) > 0
        self._labels = class_labels([] if self._are_numbers else self._found[self._column], listed)
        return {"classes": list(self._labels)} if self._labels else {}

    def apply(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a row's fields with `label` as a number, and with `class` if the labels are names."""
        value = fields.get(self._column)
        if not isinstance(value, str | int | float):
            return fields
        name = class_name(value)
        if self._are_numbers:
            if not _NUMBER.fullmatch(name):
                raise BadSample(f"the label {name[:60]!r} is not a number, as the others are")
            return {**fields, "label": int(float(name)) if float(name).is_integer() else float(name)}
        if name not in self._labels:
            raise BadSample(f"the class {name[:60]!r} is not among --classes")
        category = name if self._column == "class" else fields.get("class", name)
        return {**fields, "class": category, "label": self._labels[name]}
