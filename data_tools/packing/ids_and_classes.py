"""Normalize ids and class names, and number the classes."""

import logging
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.shards.pending import Current
from data_tools.util.lists import read_classes

log = logging.getLogger(__name__)


def id_text(value: Any) -> str:
    """Return an id as text, so that 7, 7.0 and "7" are the same id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def class_name(value: Any) -> str:
    """Return a class's name in Unicode's composed form, as macOS stores accents apart from letters."""
    return unicodedata.normalize("NFC", id_text(value))


def class_labels(found: Iterable[str], listed: Path | None) -> dict[str, int]:
    """Map each class's name to its label, and warn of names that look alike.

    Args:
        found: The names in the data. Without `listed`, they are numbered in sorted order.
        listed: A file with one name on each line, or a dataset, whose order is used instead.
    """
    if listed is None:
        names = sorted(set(map(class_name, found)))
    elif listed.is_dir():
        names = Current.read(listed).manifest.attributes.get("classes", [])
    else:
        names = [class_name(text) for text in read_classes(listed, set(map(class_name, found)))]
    labels = {name: label for label, name in enumerate(names)}
    if listed and (not names or len(labels) < len(names)):
        raise UserError(f"{listed}: must list the classes, each of them once")
    firsts: dict[str, str] = {}
    for name in names:
        first = firsts.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            log.warning("%r and %r are taken to be different classes", first, name)
    return labels
