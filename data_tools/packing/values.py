"""Ids and class names, as people write them."""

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
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def class_name(value: Any) -> str:
    """macOS spells an accented letter as two."""
    return unicodedata.normalize("NFC", id_text(value))


def class_labels(found: Iterable[str], listed: Path | None) -> dict[str, int]:
    """The label of each class: by sorted name, unless a file or a dataset lists them."""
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
        if (
            first := firsts.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        ) != name:
            log.warning("%r and %r are taken to be different classes", first, name)
    return labels
