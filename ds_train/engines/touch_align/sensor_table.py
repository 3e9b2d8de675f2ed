"""Which row of the model's table holds each sensor's tokens."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import BadSample
from data_tools.reader import Dataset
from data_tools.shards.index import tag_of
from data_tools.util import sensors
from data_tools.util.files import read_settings
from ds_train.task import Origins

UNIVERSAL_ROW = 9
_FILE, _SAMPLED_ROWS = "sensors.json", 4096
_PUBLISHED = {name: row for row, name in enumerate(sensors.PUBLISHED)}


@dataclass(frozen=True)
class SensorTable:
    # Only sensors that the model has met. Any other takes the universal tokens.
    rows: dict[str, int]
    # The rows of those that are new in this run.
    added: list[int]

    @classmethod
    def choose(cls, origins: Origins, is_published: bool) -> "SensorTable":
        """Published sensors keep their published rows. Others take the spare ones, and then new ones."""
        known = cls.read(origins.inherited).rows if origins.inherited else _PUBLISHED if is_published else {}
        names = {name for dataset in origins.datasets for name in _sensors_in(dataset)}
        taken = {UNIVERSAL_ROW, *_PUBLISHED.values(), *known.values()}
        free = (row for row in count() if row not in taken)
        new = {
            name: _PUBLISHED[name] if name in _PUBLISHED else next(free)
            for name in sorted(names - {sensors.UNIVERSAL, *known})
        }
        return cls(known | new, list(new.values()))

    @classmethod
    def read(cls, assets: Path) -> "SensorTable":
        return cls(**read_settings(assets / _FILE))

    def write(self, assets: Path) -> None:
        (assets / _FILE).write_text(json.dumps(asdict(self)))

    @property
    def size(self) -> int:
        return max([UNIVERSAL_ROW, *self.rows.values()]) + 1

    def row_of(self, sensor: Any) -> int:
        return self.rows.get(sensors.sensor_name(sensor), UNIVERSAL_ROW)

    def extended(self, tokens: np.ndarray) -> np.ndarray:
        """A parent's table. New sensors start from the universal tokens, which is how it saw them."""
        return tokens[
            [UNIVERSAL_ROW if row in self.added or row >= len(tokens) else row for row in range(self.size)]
        ]


def _sensors_in(dataset: Dataset) -> set[str]:
    if dataset.is_tagged:  # A split or a subset keeps its source's whole list.
        tags = set(np.unique(dataset.rows["sensor"]).tolist())
        return {name for name in dataset.manifest.attributes["sensors"] if tag_of(name) in tags}
    found = set()
    rows = dataset.spread(_SAMPLED_ROWS) if "sensor" in dataset.manifest.fields else ()
    for sample in dataset.samples(rows, fields_only=True):
        with suppress(BadSample):
            found.add(sensors.sensor_name(sample.fields.get("sensor")))
    return found
