"""Keep secrets out of whatever is made from the first release's files, which saved URLs with them."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from data_tools.errors import UserError
from data_tools.secrets import hide
from data_tools.util.files import MAX_YAML_BYTES, naming, read_settings, read_text
from ds_train.util.dataset_names import without_secrets


def clean_header(header: dict[str, Any], recipe: Path) -> dict[str, Any]:
    """Hide the secrets in a header's URLs and metric names. `recipe` is the file beside it."""
    settings = settings_with_secrets(recipe)
    return without_secrets(header, settings) if settings else header


def copy_recipe(source: Path, target: Path) -> None:
    """Copy a saved recipe, unchanged unless it holds a secret."""
    settings = settings_with_secrets(source)
    with naming(target):
        if settings:
            text = yaml.safe_dump(without_secrets(settings, settings), sort_keys=False, allow_unicode=True)
            target.write_text(text, encoding="utf-8")
        else:
            shutil.copyfile(source, target)


def settings_with_secrets(recipe: Path) -> dict[str, Any] | None:
    """Return a saved recipe's content if it holds a secret, and otherwise None."""
    try:
        text = read_text(recipe, MAX_YAML_BYTES)
        return read_settings(recipe) if hide(text) != text else None
    except (UserError, OSError):
        return None  # The check of its checksum reports a missing or damaged recipe.
