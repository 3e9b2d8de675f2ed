"""Test conditions on the Parquet table that lies beside an adopted tar, as img2dataset writes one.

A table has a row for each sample, under its `key`. The index has each numeric key too, so the samples of a
whole shard are chosen without reading its tar.
"""

import io
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_tools.errors import BadSample, UserError, first_line
from data_tools.packing.conditions import Condition
from data_tools.reader import Dataset
from data_tools.shards import index
from data_tools.shards.index_reader import ShardIndex
from data_tools.storage.location import Location

_KEY_COLUMNS = ("key", "__key__")
_ORDERS = ("<", "<=", ">", ">=")


class Columns:
    """The Parquet table of one tar. `names` are its columns, or none if it has no keys."""

    def __init__(self, path: Location) -> None:
        self.path = path
        with self._reading():
            self._file = pq.ParquetFile(path if isinstance(path, Path) else io.BytesIO(path.read_bytes()))
        names = self._file.schema_arrow.names
        self._key = next((name for name in _KEY_COLUMNS if name in names), None)
        self.names: list[str] = names if self._key else []

    def column_of(self, field: str) -> str | None:
        """Return the column that holds a field, which may be a dotted path."""
        return next((name for name in (field, field.partition(".")[0]) if name in self.names), None)

    def positions(self, dataset: Dataset, shard: ShardIndex) -> np.ndarray:
        """Return the table's row for each of a shard's samples, or -1 for one that it does not list."""
        keys = self._read(str(self._key)).cast(pa.string())
        annotations = shard.rows["annotation"]
        if (annotations != index.NO_ANNOTATION).all() and pc.all(pc.ascii_is_decimal(keys)).as_py():
            numbers = pc.utf8_slice_codeunits(keys, -index.KEY_DIGITS).cast(pa.int32())
            if pc.count_distinct(numbers).as_py() == len(keys):
                wanted = pa.array(index.key_numbers(annotations))
                return pc.index_in(wanted, numbers).fill_null(-1).to_numpy()
        samples = dataset.samples(shard.row_numbers.tolist(), fields_only=True)
        wanted = pa.array([sample.key for sample in samples], pa.string())
        return pc.index_in(wanted, keys).fill_null(-1).to_numpy()

    def test(self, condition: Condition, positions: np.ndarray) -> tuple[np.ndarray, dict[int, BadSample]]:
        """Test the table's rows at `positions`.

        Returns:
            Whether each meets the condition, and the error of each that cannot be tested, by its place.
        """
        name = str(self.column_of(condition.field))
        values = self._read(name).take(pa.array(positions, mask=positions < 0))
        is_number = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
        if is_number and condition.relation in _ORDERS:
            return _within_bound(condition, name, values), {}
        results = np.zeros(len(values), bool)
        errors = {}
        for place, value in enumerate(_plain_values(values)):
            try:
                results[place] = condition.holds({name: value})
            except BadSample as error:
                errors[place] = error
        return results, errors

    def _read(self, name: str) -> Any:
        with self._reading():
            return self._file.read([name], use_threads=False)[name].combine_chunks()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{self.path}: cannot be read as Parquet: {first_line(error)}") from None


def _within_bound(condition: Condition, name: str, values: Any) -> np.ndarray:
    """Test a bound on a column of numbers, by finding where its answer changes among the sorted ones."""
    is_number = values.is_valid().to_numpy(zero_copy_only=False)
    numbers = values.fill_null(0).to_numpy()
    is_number &= ~np.isnan(numbers)
    ordered = np.sort(numbers[is_number])
    is_lower_bound = condition.relation.startswith(">")
    change = bisect_left(
        ordered, True, key=lambda number: condition.holds({name: _as_written(number)}) == is_lower_bound
    )
    is_above = numbers >= ordered[change] if change < len(ordered) else np.zeros(len(numbers), bool)
    return is_number & (is_above == is_lower_bound)


def _as_written(number: Any) -> Any:
    """Return a NumPy number as a plain one. A float32 0.3 becomes 0.3, and not 0.30000001."""
    return float(str(number)) if isinstance(number, np.floating) else int(number)


def _plain_values(values: Any) -> list[Any]:
    """Return a column as the values that JSON has. Dates, decimals and the like become text."""
    if pa.types.is_floating(values.type):
        return [None if np.isnan(one) else _as_written(one) for one in values.to_numpy(zero_copy_only=False)]
    plain = str | int | float | list | dict | None
    return [value if isinstance(value, plain) else str(value) for value in values.to_pylist()]
