"""Parse and test `--where` conditions, such as `label < 10`. A condition is never evaluated as code."""

import json
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.packing.ids_and_classes import Classes
from data_tools.util.numbers import readings

_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_FORM = re.compile(
    r"(?P<field>.+?)\s*(?:(?P<relation>==?|!=|<=|>=|<|>|~|\sin\s)\s*(?P<value>.+))?", re.DOTALL
)


def is_blank(value: Any) -> bool:
    """Tell whether a cell is empty. A data frame has NaN there."""
    return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def values_at(value: Any, path: str) -> list[Any]:
    """Return the values at a dotted path, such as `instances.label`, looking inside lists on the way.

    Null, NaN and empty values are left out.
    """
    if isinstance(value, list):
        return [found for item in value for found in values_at(item, path)]
    if not path:
        return [] if is_blank(value) else [value]
    if not isinstance(value, Mapping):
        return []
    name, _, rest = (path, "", "") if path in value else path.partition(".")
    return values_at(value.get(name), rest)


@dataclass(frozen=True)
class Condition:
    """A test of one field: its dotted path, a relation such as `<=`, and the values to compare with."""

    field: str
    # Empty if the field only has to exist.
    relation: str
    choices: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """Parse `FIELD`, or `FIELD RELATION VALUE`."""
        form = _FORM.fullmatch(text.strip())
        if not form or re.search(r"[=<>~!]", form["field"]):
            raise UserError(
                f"--where {text!r}: expected FIELD, or FIELD, then one of = != < <= > >= ~ in, then a value"
            )
        relation = (form["relation"] or "").strip()
        value = form["value"] or ""
        choices = value.strip("[]()").split(",") if relation == "in" else [value]
        if relation in _ORDERS and len(readings(_unquoted(value))) != 1:
            raise UserError(
                f"--where {text!r}: {relation} compares numbers, and {value!r} is not one, such as 1234.5"
            )
        return cls(form["field"], relation, tuple(map(_unquoted, choices)))

    def spelt_as(self, classes: Classes) -> "Condition":
        """Return a condition on a class's name with that name in the letter case that the dataset has."""
        if self.field.rpartition(".")[2] not in ("class", "category"):
            return self
        return replace(self, choices=tuple(map(classes.spelling, self.choices)))

    def holds(self, fields: Mapping[str, Any]) -> bool:
        """Test a sample's fields. A field with several values meets the condition if any of them does.

        Raises:
            BadSample: If a value cannot be compared, which is not the same as failing the test.
        """
        values = values_at(fields, self.field)
        if not self.relation:
            return bool(values)
        if self.relation in _ORDERS:
            results = [self._compare(value, _ORDERS[self.relation], self.choices[0]) for value in values]
            return any(results)
        if self.relation == "~":
            return any(self.choices[0].casefold() in _text(value).casefold() for value in values)
        results = [self._equal(value, choice) for value in values for choice in self.choices]
        return any(results) != (self.relation == "!=")

    def _equal(self, value: Any, choice: str) -> bool:
        """Compare a value with the user's text, by the value's type, so that the id "007" is not "7"."""
        if isinstance(value, bool) and choice.lower() in _TRUTHS:
            return value == _TRUTHS[choice.lower()]
        if not isinstance(value, str):
            return self._compare(value, operator.eq, choice)
        if value.lower() in ("true", "false"):  # Spreadsheets and Python spell these differently.
            return value.lower() == choice.lower()
        # A table's cells are text, in which 0.5 may be written 0.50 or 0,5.
        has_decimals = self.field != "id" and re.search(r"\d[.,]\d", f"{value} {choice}")
        if value != choice and has_decimals and readings(value) and readings(choice):
            return self._compare(value, operator.eq, choice)
        return value == choice

    def _compare(self, value: Any, relation: Callable[[Any, Any], bool], choice: str) -> bool:
        """Compare two numbers. One that can be read in two ways will do if both give the same answer."""
        text = _text(value)
        answers = {relation(left, right) for left in readings(text) for right in readings(choice)}
        if len(answers) == 1:
            return answers.pop()
        cause = "its comma may mark decimals or thousands" if answers else "they are not both numbers"
        raise BadSample(f"its {self.field}, {text[:60]!r}, cannot be compared with {choice!r}: {cause}")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
