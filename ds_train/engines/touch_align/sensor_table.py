"""Assign each sensor a row of the touch tower's table of sensor tokens."""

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
from ds_train.task import Origins
from ds_train.toolkit.sizes import read_sizes, save_sizes

UNIVERSAL_ROW = 9
_FILE = "sensors.json"
_SAMPLED_ROWS = 4096
_PUBLISHED = {name: row for row, name in enumerate(sensors.PUBLISHED)}


@dataclass(frozen=True)
class SensorTable:
    """The rows of the sensors that a model knows. It is saved among the run's assets."""

    # Only sensors that the model has met. Any other takes the universal tokens.
    rows: dict[str, int]
    # The rows of those that are new in this run.
    added: list[int]

    @classmethod
    def choose(cls, origins: Origins, *, is_published: bool) -> "SensorTable":
        """Add the training sets' sensors to those that the starting weights know.

        Published sensors keep their published rows. Others take the spare rows, and then new ones.
        """
        known = _PUBLISHED if is_published else {}
        if origins.inherited:
            known = cls.read(origins.inherited).rows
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
        """Read the table from an assets folder."""
        return cls(**read_sizes(assets, _FILE, "touch-align"))

    def write(self, assets: Path) -> None:
        """Save the table in an assets folder."""
        save_sizes(assets, _FILE, asdict(self))

    @property
    def size(self) -> int:
        """The number of rows that the model needs."""
        return max([UNIVERSAL_ROW, *self.rows.values()]) + 1

    def row_of(self, sensor: Any) -> int:
        """Return the row for a sensor's name or published number. An unknown one is universal."""
        return self.rows.get(sensors.sensor_name(sensor), UNIVERSAL_ROW)

    def extended(self, tokens: np.ndarray) -> np.ndarray:
        """Grow an earlier model's sensor tokens, [rows, tokens, width], to this table's size.

        New sensors start from the universal tokens, since that is how the earlier model saw them.
        """
        return tokens[
            [UNIVERSAL_ROW if row in self.added or row >= len(tokens) else row for row in range(self.size)]
        ]


def _sensors_in(dataset: Dataset) -> set[str]:
    """Name a dataset's sensors: all of them if its index has tags, and else those of a sample of rows."""
    if dataset.is_tagged:  # A split or a subset keeps its source's whole list.
        tags = set(np.unique(dataset.rows["sensor"]).tolist())
        return {name for name in dataset.manifest.attributes["sensors"] if tag_of(name) in tags}
    found = set()
    rows = dataset.spread(_SAMPLED_ROWS) if "sensor" in dataset.manifest.fields else ()
    for sample in dataset.samples(rows, fields_only=True):
        with suppress(BadSample):
            found.add(sensors.sensor_name(sample.fields.get("sensor")))
    return found
