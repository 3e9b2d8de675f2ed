"""Ids and class names, as people write them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.files import text_lines
from data_tools.manifest import Manifest


def id_text(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def class_labels(found: Iterable[str], listed: Path | None) -> dict[str, int]:
    """The label of each class: by sorted name, unless a file or a dataset lists them."""
    if listed is None:
        names = sorted(set(found))
    elif listed.is_dir():
        names = Manifest.read(listed).attributes.get("classes", [])
    else:
        names = [text.strip() for _, text in text_lines(listed)]
    labels = {name: label for label, name in enumerate(names)}
    if listed and (not names or len(labels) < len(names)):
        raise UserError(f"{listed}: must list the classes, each of them once")
    return labels
