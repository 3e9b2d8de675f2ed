"""Read a DeepSpeed configuration file as DeepSpeed does."""

from pathlib import Path
from typing import Any

import hjson

from data_tools.util.files import MAX_YAML_BYTES, check_nesting, parse_json, read_settings, too_large


def read_deepspeed(path: Path) -> dict[str, Any]:
    """Read a DeepSpeed JSON, leaving out the keys whose value is "auto"."""
    return _without_auto(read_settings(path, _parse))


def _parse(text: str, path: Path) -> Any:
    """Parse the text as Hjson, as DeepSpeed does, so that comments and trailing commas are allowed."""
    if len(text) > MAX_YAML_BYTES:
        raise too_large(path, MAX_YAML_BYTES)
    try:
        tree = hjson.loads(text, object_pairs_hook=dict)
    except (hjson.HjsonDecodeError, RecursionError):
        return parse_json(text, path)  # For its error message.
    check_nesting(tree, path)
    return tree or parse_json(text, path)  # Hjson takes an empty file for an empty object.


def _without_auto(value: Any) -> Any:
    """Drop the keys set to "auto". A missing key gets the recipe's value, or else DeepSpeed's default."""
    if isinstance(value, dict):
        return {key: _without_auto(item) for key, item in value.items() if str(item).lower() != "auto"}
    return value
