"""Apply a function to every tensor of a batch, however it is nested."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `function` applied to each tensor, leaving the original as it is.

    It looks into lists, tuples, dataclasses and mappings, such as transformers' BatchEncoding. Each keeps
    its type, and one that holds no tensor is not copied.
    """
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        changed = _changed(function, value)
        return _with_items(value, changed) if changed else value
    if isinstance(value, list | tuple):
        changed = _changed(function, dict(enumerate(value)))
        if not changed:
            return value
        items = [changed.get(position, item) for position, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if is_dataclass(value) and not isinstance(value, type):
        changed = _changed(
            function, {field.name: getattr(value, field.name, None) for field in fields(value)}
        )
        result = copy.copy(value) if changed else value
        for name, item in changed.items():
            object.__setattr__(result, name, item)  # It may be frozen.
        return result
    return value


def _changed(function: Callable[[Tensor], Tensor], items: Mapping[Any, Any]) -> dict[Any, Any]:
    """Map the items, and return only those that became another object."""
    mapped = ((key, item, map_tensors(function, item)) for key, item in items.items())
    return {key: after for key, before, after in mapped if after is not before}


def _with_items(mapping: Mapping[Any, Any], changed: dict[Any, Any]) -> Mapping[Any, Any]:
    """Return a copy of the mapping with these items replaced, of the same type if that is mutable."""
    if not isinstance(mapping, MutableMapping):
        return {**mapping, **changed}
    result = copy.copy(mapping)
    for key, item in changed.items():
        result[key] = item
    return result
