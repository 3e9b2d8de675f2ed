"""Normalize ids and class names, and number the classes."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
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


def folded(name: str) -> str:
    """Return what the spellings of one class have in common, whatever their letter case, width or spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Classes:
    """Class names in the order of their labels.

    A name is found in any letter case, unless the list itself tells two apart by that, as a list of letters
    does, or ImageNet's with a Cardigan (a dog) and a cardigan.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._labels = {name: label for label, name in enumerate(names)}
        counts = Counter(map(folded, names))
        self._folded_labels = {
            folded(name): label for name, label in self._labels.items() if counts[folded(name)] == 1
        }

    @classmethod
    def choose(cls, found: Iterable[str], listed: Path | None, origin: object) -> "Classes":
        """Number a source's classes.

        Args:
            found: The names in the data, or a Counter of them. They are numbered in sorted order.
            listed: A file with one name on each line, or a dataset, whose names are used instead.
            origin: The source, for messages.
        """
        counts = Counter(found)
        if listed is None:
            return cls(sorted(set(usual_spellings(counts, origin).values())))
        if listed.is_dir():
            names = Current.read(listed).manifest.attributes.get("classes", [])
        else:
            names = [class_name(text) for text in read_classes(listed, counts)]
        if not names or len(set(names)) < len(names):
            raise UserError(f"{listed}: must list the classes, each of them once")
        return cls(names)

    def label(self, name: str) -> int | None:
        """Return the label of a class, or None if there is no such class."""
        return self._labels.get(name, self._folded_labels.get(folded(name)))

    def spelling(self, name: str) -> str:
        """Return a name as this list spells it, or as it is if it is no class."""
        label = self.label(name)
        return name if label is None else self.names[label]

    def attributes(self) -> dict[str, list[str]]:
        """Return what a dataset's manifest says of its classes."""
        return {"classes": self.names} if self.names else {}


def usual_spellings(counts: Counter[str], origin: object) -> dict[str, str]:
    """Map each name to the commonest of those that differ from it only in letter case."""
    variants = defaultdict(list)
    for name in sorted(counts, reverse=True):  # In a tie, lower case wins.
        variants[folded(name)].append(name)
    usual = {}
    for names in variants.values():
        if len(names) > 1 and len(names[0]) == 1:  # Where the classes are letters, their case may matter.
            raise case_clash(origin, *names[:2])
        usual.update(dict.fromkeys(names, max(names, key=counts.__getitem__)))
        if len(names) > 1:
            log.warning("%s are taken to be one class", " and ".join(map(repr, names)))
        if names[0].endswith(".") and folded(names[0][:-1]) in variants:
            log.warning("%r and %r are taken to be different classes", names[0], names[0][:-1])
    return usual


def case_clash(origin: object, first: str, second: str) -> UserError:
    """Build the error for two names that may be one class or two."""
    return UserError(
        f"{origin}: the classes {first!r} and {second!r} differ only in letter case. Pass --classes with a "
        "file that lists one of them, to make them one class, or both, to keep two"
    )
