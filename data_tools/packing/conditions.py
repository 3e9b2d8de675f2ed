"""Parse and test `--where` conditions, such as `label < 10`. A condition is never evaluated as code."""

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
_FORM = re.compile(
    r"(?P<field>.+?)\s*(?:(?P<relation>==?|!=|<=|>=|<|>|~|\sin\s)\s*(?P<value>.+))?", re.DOTALL
)


def values_at(value: Any, path: str) -> list[Any]:
    """Return the values at a dotted path, such as `instances.label`, looking inside lists on the way.

    Null and empty values are left out.
    """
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
        if relation in _ORDERS and _number(_unquoted(value)) is None:
            raise UserError(f"--where {text!r}: {relation} compares numbers, and {value!r} is not one")
        return cls(form["field"], relation, tuple(map(_unquoted, choices)))

    def holds(self, fields: Mapping[str, Any]) -> bool:
        """Test a sample's fields. A field with several values meets the condition if any of them does."""
        values = values_at(fields, self.field)
        if not self.relation:
            return bool(values)
        if self.relation in _ORDERS:
            bound = _number(self.choices[0])
            return any(
                _ORDERS[self.relation](number, bound) for number in map(_number, values) if number is not None
            )
        if self.relation == "~":
            return any(self.choices[0].casefold() in _text(value).casefold() for value in values)
        is_equal = any(_equal(value, choice) for value in values for choice in self.choices)
        return is_equal != (self.relation == "!=")


def _equal(value: Any, choice: str) -> bool:
    """Compare a value with the user's text, by the value's type, so that the id "007" is not "7"."""
    if isinstance(value, bool):
        return _text(value) == choice.lower()
    if isinstance(value, int | float):
        return _number(value) is not None and _number(value) == _number(choice)
    return value == choice


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _number(value: Any) -> Decimal | None:
    """Read a value as an exact number, or return None if it is not one."""
    try:
        number = Decimal(_text(value))
    except InvalidOperation:
        return None
    return None if number.is_nan() else number


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
