"""Conditions on fields, such as `label < 10`. They are parsed, never evaluated as code."""

import json
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from data_tools.errors import UserError

_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_FORM = re.compile(r"(.+?)\s*(?:(==?|!=|<=|>=|<|>|~|\sin\s)\s*(.+))?", re.DOTALL)


def values_at(value: Any, path: str) -> list[Any]:
    """What a dotted path leads to, through any lists on the way. Null and empty values are left out."""
    if isinstance(value, list):
        return [found for item in value for found in values_at(item, path)]
    if not path:
        return [] if value in (None, "") else [value]
    if not isinstance(value, Mapping):
        return []
    name, _, rest = (path, "", "") if path in value else path.partition(".")
    return values_at(value.get(name), rest)


@dataclass(frozen=True)
class Condition:
    field: str
    # Empty if the field only has to be there.
    relation: str
    choices: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Condition":
        form = _FORM.fullmatch(text.strip())
        if not form or re.search(r"[=<>~!]", form[1]):
            raise UserError(
                f"--where {text!r}: expected FIELD, or FIELD, then one of = != < <= > >= ~ in, then a value"
            )
        relation, value = (form[2] or "").strip(), form[3] or ""
        choices = tuple(map(_unquoted, value.strip("[]()").split(",") if relation == "in" else [value]))
        if relation in _ORDERS and _number(choices[0]) is None:
            raise UserError(f"--where {text!r}: {relation} compares numbers, and {value!r} is not one")
        return cls(form[1], relation, choices)

    def holds(self, fields: Mapping[str, Any]) -> bool:
        """A field with several values meets the condition if any of them does."""
        values = values_at(fields, self.field)
        if not self.relation:
            return bool(values)
        if self.relation in _ORDERS:
            numbers = (number for value in values if (number := _number(_text(value))) is not None)
            return any(_ORDERS[self.relation](number, _number(self.choices[0])) for number in numbers)
        if self.relation == "~":
            return any(self.choices[0].casefold() in _text(value).casefold() for value in values)
        is_equal = any(_equal(value, choice) for value in values for choice in self.choices)
        return is_equal != (self.relation == "!=")


def _equal(value: Any, choice: str) -> bool:
    """Text is compared as text, so the id 007 is not the id 7."""
    if isinstance(value, bool):
        return _text(value) == choice.lower()
    return (
        _number(_text(value)) == _number(choice) is not None
        if isinstance(value, int | float)
        else value == choice
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _number(text: str) -> Decimal | None:
    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    return None if number.is_nan() else number


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
