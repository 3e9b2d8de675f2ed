"""Match datasets' classes by name, since two datasets may number the same classes differently.

A run has one table of class names. A task sees every dataset as if it had been packed with that table: the
manifest's `classes` and each sample's `label` change together, so a task that looks names up stays right.
"""

import copy
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import BadSample, UserError
from data_tools.packing.ids_and_classes import folded
from data_tools.reader import Dataset, Sample
from data_tools.shards.fetching import Fetched
from data_tools.shards.manifest import Manifest
from data_tools.storage.location import Location
from data_tools.util.files import read_settings, write_atomically
from ds_train.checkpoint.saved import SavedModel
from ds_train.task import Context, Engine
from ds_train.util.global_generators import preserving_globals

# Among a run's assets, so that checkpoints and exports have it too.
TABLE = "training_classes.json"
_SAMPLES_TRIED = 8


def united(manifests: Iterable[Manifest]) -> list[str]:
    """Return every class of these datasets. Those of the first keep their numbers and their spelling."""
    table: list[str] = []
    for manifest in manifests:
        table = _joined(table, _spelt_as(table, _names(manifest)))
    return table


def new_table(datasets: Iterable[Dataset], first_weights: Location | None) -> list[str]:
    """Return a new run's classes, in the order of the model that it starts from if that has the same ones."""
    table = united(dataset.manifest for dataset in datasets)
    if table and first_weights:
        with suppress(UserError):  # A run that has saved no longer needs that model.
            inherited = table_of(SavedModel.find(first_weights))
            return inherited if Counter(inherited) == Counter(_spelt_as(inherited, table)) else table
    return table


def write_table(table: Sequence[str], assets: Path) -> None:
    """Save the class names in a run's `assets` folder."""
    write_atomically(assets / TABLE, json.dumps({"classes": table}))


def table_of(saved: SavedModel) -> list[str]:
    """Return the classes that a model was trained on, or an empty list if they are not known.

    The first release saved no table, so its runs' training data is read, if it is still where it was.
    """
    if not saved.has_recipe:
        return []
    if (saved.assets / TABLE).is_file():
        return read_settings(saved.assets / TABLE)["classes"]
    with suppress(UserError, OSError):
        entries = read_settings(saved.recipe).get("data", {}).get("train", {}).values()
        manifests = [Manifest.read(Path(entry["path"])) for entry in entries]
        fingerprints = [manifest.fingerprint for manifest in manifests]
        if saved.header.get("identity", {}).get("data.train (content)", fingerprints) == fingerprints:
            return reduce(_joined, map(_names, manifests), [])  # That release told `Cat` from `cat`.
    return []


def renumbered(dataset: Dataset, table: Sequence[str]) -> Dataset:
    """Return the dataset with the table's numbering. Classes that the table lacks come after its own."""
    stored = dataset.stored if isinstance(dataset, _Renumbered) else dataset
    names = _names(stored.manifest)
    return stored if not names or not table or names == list(table) else _Renumbered(stored, table)


def matched(dataset: Dataset, table: Sequence[str], engine: Engine[Any]) -> Dataset:
    """Renumber a dataset, and refuse it if the task would take an unknown class for one of the model's."""
    result = renumbered(dataset, table)
    if not isinstance(result, _Renumbered) or not result.unknown:
        return result
    if _uses_class_numbers(engine, result):
        shown = ", ".join(map(repr, result.unknown[:5]))
        more = f" and {len(result.unknown) - 5} more" if len(result.unknown) > 5 else ""
        raise UserError(
            f"{dataset.path}: has classes that the model is not trained on: {shown}{more}. "
            "Check their spelling against the training data's, or pack it without them"
        )
    shares_a_class = len(result.unknown) < len(result.labels)
    return result if shares_a_class else result.stored


def sample_of(dataset: Dataset, row: int, fetched: Fetched | None) -> Sample:
    """Return `dataset[row]`, with the bytes that have already been fetched for it."""
    sample_type = _RenumberedSample if isinstance(dataset, _Renumbered) else Sample
    return sample_type(dataset, row, fetched)


def _names(manifest: Manifest) -> list[str]:
    return manifest.attributes.get("classes") or []


def _joined(table: list[str], names: list[str]) -> list[str]:
    """Return the table, followed by those of the names that it lacks."""
    return [name for name, _ in dict.fromkeys([*_unique_keys(table), *_unique_keys(names)])]


def _spelt_as(table: Sequence[str], names: Sequence[str]) -> list[str]:
    """Give one dataset's class names the table's letter case, so that its `Cat` is the table's `cat`.

    A dataset that lists both was packed to have two classes, and keeps them.
    """
    spellings = defaultdict(set)
    for name in table:
        spellings[folded(name)].add(name)
    own = Counter(map(folded, set(names)))
    spelt = []
    for name in names:
        known = spellings[folded(name)]
        if name not in known and len(known) > 1 and own[folded(name)] == 1:
            raise UserError(
                f"the class {name!r} could be any of {sorted(known)}, which differ only in letter case; "
                "spell it as one of them"
            )
        spelt.append(next(iter(known)) if len(known) == own[folded(name)] == 1 else name)
    return spelt


def _unique_keys(names: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yield (name, occurrence) for each class, since two may share a name, as ImageNet's two cranes do."""
    seen: Counter[str] = Counter()
    for name in names:
        yield name, seen[name]
        seen[name] += 1


class _Renumbered(Dataset):
    """A view of the dataset `stored` whose classes are numbered as in `table`."""

    def __init__(self, stored: Dataset, table: Sequence[str]) -> None:
        vars(self).update(vars(stored))
        self.stored = stored
        self.table = table
        numbers = {key: number for number, key in enumerate(_unique_keys(table))}
        spelt = _spelt_as(table, _names(stored.manifest))
        self.spellings = dict(zip(_names(stored.manifest), spelt, strict=True))
        # The new number of each stored one.
        self.labels = [numbers.setdefault(key, len(numbers)) for key in _unique_keys(spelt)]
        names = [name for name, _ in numbers]
        self.unknown = names[len(table) :]
        self.manifest = replace(stored.manifest, attributes={**stored.manifest.attributes, "classes": names})

    def __getitem__(self, row: int) -> Sample:
        return _RenumberedSample(self, row)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Renumbered, (self.stored, self.table)

    def samples(self, rows: Iterable[int], fields_only: bool = False) -> Iterator[Sample]:
        return map(_RenumberedSample.like, super().samples(rows, fields_only))


class _RenumberedSample(Sample):
    """A sample whose `label`, and each of its instances', is translated when the fields are first read."""

    __slots__ = ()
    dataset: _Renumbered

    @classmethod
    def like(cls, sample: Sample) -> Sample:
        return cls(sample.dataset, sample.row, sample._fetched)

    @property
    def fields(self) -> dict[str, Any]:
        if self._fields is None:
            fields = super().fields
            for labelled in (fields, *_instances(fields)):
                label = labelled.get("label")
                if type(label) is int and 0 <= label < len(self.dataset.labels):
                    labelled["label"] = self.dataset.labels[label]
                for key in ("class", "category"):
                    if isinstance(labelled.get(key), str):
                        labelled[key] = self.dataset.spellings.get(labelled[key], labelled[key])
        return super().fields

    def sharing_members(self) -> list[Sample]:
        return list(map(self.like, super().sharing_members()))


def _instances(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    found = fields.get("instances")
    return [instance for instance in found if isinstance(instance, dict)] if isinstance(found, list) else []


class _Watched(dict[str, Any]):
    """A dict that notes which keys are looked up."""

    def __init__(self, items: Mapping[str, Any], looked_up: set[str]) -> None:
        super().__init__(items)
        self._looked_up = looked_up

    def __getitem__(self, key: str) -> Any:
        self._looked_up.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._looked_up.add(key)
        return super().get(key, default)


def _uses_class_numbers(engine: Engine[Any], dataset: _Renumbered) -> bool:
    """Whether the task reads a sample's label and never its class's name, seen by batching a few samples.

    A task that needs no labels, or looks names up for itself, can be given classes that training lacked.
    """
    looked_up: set[str] = set()
    watched = copy.copy(dataset)
    watched.manifest = replace(dataset.manifest, attributes=_Watched(dataset.manifest.attributes, looked_up))
    engine.check_dataset(watched)
    rng = np.random.default_rng(0)
    for group, rows in engine.recipe.kinds_in(dataset).items():
        context = Context(training=False, group=group)
        for row in rows[:: max(1, len(rows) // _SAMPLES_TRIED)]:
            with suppress(BadSample), preserving_globals():
                sample = watched[int(row)]
                fields = dict(sample.fields)
                if _instances(fields):
                    fields["instances"] = [_Watched(instance, looked_up) for instance in _instances(fields)]
                sample._fields = _Watched(fields, looked_up)
                engine.collate([engine.prepare(sample, rng, context)], rng, context)
    return "label" in looked_up and looked_up.isdisjoint({"classes", "class", "category"})
