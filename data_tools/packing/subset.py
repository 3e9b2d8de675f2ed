"""Write a subset of a dataset, as a new index over the same tars. Workers choose a shard at a time."""

from collections import Counter
from collections.abc import Container, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data_tools.errors import BadSample, UserError
from data_tools.packing.assembly import Assembly
from data_tools.packing.conditions import Condition
from data_tools.packing.contents import Contents, contents_of_rows
from data_tools.packing.ids_and_classes import id_text
from data_tools.packing.output import open_output
from data_tools.packing.skips import Budget
from data_tools.reader import Dataset
from data_tools.shards import mapping
from data_tools.shards.index_reader import ShardIndex
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.storage.location import Location, reference
from data_tools.storage.overlap import check_no_overlap
from data_tools.storage.remote import Outage
from data_tools.util import progress
from data_tools.util.lists import read_ids
from data_tools.util.parallel import ordered_map, tick

if TYPE_CHECKING:
    from data_tools.packing.columns import Columns


@dataclass
class _Choice:
    """What has been decided about a shard's samples. Each array has a value for each sample."""

    shard: ShardIndex
    # Whether it has passed every test so far.
    matches: np.ndarray
    # Why a sample cannot be tested, by its place in the shard.
    bad: dict[int, str] = field(default_factory=dict)
    found_ids: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Selection:
    """Which samples of a dataset to keep."""

    dataset: Dataset
    out: Location
    ids: Container[str] | None
    conditions: Sequence[Condition]
    invert: bool

    def choose(self, number: int) -> tuple[Contents, set[str]]:
        """Return the chosen samples of one shard, and those of the listed ids that it has."""
        manifest = self.dataset.manifest
        shard = self.dataset.index.of_shard(number)
        choice = _Choice(shard, np.ones(len(shard.rows), bool))
        conditions = self._test_columns(number, choice)
        must_count_fields = any(count < manifest.samples for count in manifest.fields.values())
        must_read = self.ids is not None or conditions or must_count_fields
        fields = self._test_samples(conditions, choice) if must_read else None
        is_kept = choice.matches != self.invert
        is_kept[list(choice.bad)] = False
        if fields is None:
            fields = Counter(dict.fromkeys(manifest.fields, int(is_kept.sum())))
        file = replace(manifest.shards[number], name=reference(self.dataset.files.path(number), self.out))
        contents = contents_of_rows(shard, is_kept, manifest.members, self.dataset.groups, file, fields)
        contents.bad += [choice.bad[place] for place in sorted(choice.bad)]
        tick()
        return contents, choice.found_ids

    def _test_columns(self, number: int, choice: _Choice) -> list[Condition]:
        """Test the conditions that the shard's Parquet table can answer, and return the others."""
        columns = _columns_of(self.dataset, number) if self.conditions else None
        answered = [one for one in self.conditions if columns and self._is_column(columns, one.field)]
        others = [one for one in self.conditions if one not in answered]
        for condition in others:
            if not _is_field(self.dataset, condition.field):
                raise UserError(
                    f"{_table_path(self.dataset, number)}: is missing, or has no column {condition.field!r}"
                )
        if columns and answered:
            positions = columns.positions(self.dataset, choice.shard)
            for condition in answered:
                results, errors = columns.test(condition, positions)
                choice.matches &= results
                for place, error in errors.items():
                    choice.bad[place] = f"{columns.path}, row {positions[place] + 1}: {error}"
        return others

    def _is_column(self, columns: "Columns", name: str) -> bool:
        """Return whether a field is read from the table, as it is unless `--field` gave it a meaning."""
        column = columns.column_of(name)
        mapped = self.dataset.manifest.mapping or {}
        return column is not None and mapped.get(column) in (None, mapping.USUAL.get(column))

    def _test_samples(self, conditions: Sequence[Condition], choice: _Choice) -> Counter[str]:
        """Test the ids and conditions on the samples' own fields, and count the fields of those kept."""
        counts: Counter[str] = Counter()
        is_undecided = choice.matches | (self.invert or self.ids is not None)
        is_undecided[list(choice.bad)] = False
        places = np.flatnonzero(is_undecided)
        samples = self.dataset.samples(choice.shard.row_numbers[places].tolist(), fields_only=True)
        for place, sample in zip(places.tolist(), samples, strict=True):
            tick(0)
            try:
                fields = sample.fields
                is_listed = True
                if self.ids is not None:
                    name = id_text(fields.get("id"))
                    is_listed = name in self.ids
                    choice.found_ids.update([name] if is_listed else [])
                matches = choice.matches[place] and is_listed and all(one.holds(fields) for one in conditions)
            except BadSample as error:
                choice.bad[place] = sample.describe(error)
                continue
            choice.matches[place] = matches
            if matches != self.invert:
                counts.update(fields.keys())
        return counts


# The selection at work. Forked workers inherit it, which saves sending the ids with every job.
_selection: list[_Selection] = []


def write_subset(
    dataset: Dataset,
    out: Location,
    ids: Path | None,
    conditions: Sequence[Condition],
    *,
    invert: bool = False,
    skip_bad: int = 0,
    workers: int = 1,
    overwrite: bool = False,
) -> None:
    """Index the samples that are listed in `ids` and meet every condition.

    Args:
        dataset: The dataset to choose from.
        out: The folder for the subset.
        ids: A file with one id on each line, or None for every id.
        conditions: Tests of the samples' fields, or of the columns of a Parquet table beside each tar.
        invert: Keep all the other samples instead.
        skip_bad: How many unreadable samples and unknown ids to tolerate.
        workers: Processes to use.
        overwrite: Whether a dataset in `out` may be replaced.
    """
    if not ids and not conditions:
        raise UserError("say what to keep, with --ids FILE or --where CONDITION")
    for condition in conditions:
        _check_field(dataset, condition.field)
    if dataset.is_pending:
        raise UserError(
            f"{dataset.path}: is still being put in place; let its command finish, or run that again"
        )
    check_no_overlap(out, [*dataset.locations(), *([ids] if ids else [])])
    with open_output(out, overwrite, borrows_shards=True) as output:
        assembly = Assembly(output, Budget(skip_bad))
        lines = {text: number for number, text in read_ids(ids)} if ids else {}
        _selection[:] = [_Selection(dataset, out, lines if ids else None, conditions, invert)]
        found: set[str] = set()
        shards = range(len(dataset.manifest.shards))
        results = ordered_map(_choose, shards, min(workers, len(shards)))
        with progress.progress("Choosing from shards", len(shards)), closing(results):
            for contents, found_ids in results:
                assembly.add(contents)
                found |= found_ids
        for position, (name, number) in enumerate(lines.items()):
            is_header = position == 0 and name.lower() == "id"
            if name not in found and not is_header:
                assembly.skipped.add(
                    Skip(BAD_ROW, f"{ids}, line {number}: no sample has the id {name[:60]!r}")
                )
        if not assembly.manifest.records:
            raise UserError(f"{dataset.path}: no sample is left in this subset")
        assembly.manifest.mapping = dataset.manifest.mapping
        assembly.manifest.attributes = dataset.manifest.attributes
        output.publish(assembly.finish())


def _choose(shard: int) -> tuple[Contents, set[str]]:
    return _selection[0].choose(shard)


def _is_field(dataset: Dataset, name: str) -> bool:
    return name in dataset.manifest.fields or name.partition(".")[0] in dataset.manifest.fields


def _check_field(dataset: Dataset, name: str) -> None:
    """Refuse a field that neither a sample nor the first Parquet table has, and suggest the nearest name."""
    if _is_field(dataset, name):
        return
    columns = _columns_of(dataset, 0)
    if columns and columns.column_of(name):
        return
    known = list(dict.fromkeys([*dataset.manifest.fields, *(columns.names if columns else [])]))
    near = get_close_matches(name.lower(), known, 1)
    hint = f"did you mean {near[0]!r}?" if near else f"its fields are {known}"
    raise UserError(f"{dataset.path}: no sample has a field {name!r}; {hint}")


def _table_path(dataset: Dataset, shard: int) -> Location:
    tar = dataset.files.path(shard)
    stem = dataset.manifest.shards[shard].name.partition("?")[0].rpartition("/")[2].rpartition(".")[0]
    return tar.parent / f"{stem}.parquet"


def _columns_of(dataset: Dataset, shard: int) -> "Columns | None":
    """Open the Parquet table beside an adopted tar, if there is one."""
    path = _table_path(dataset, shard)
    try:
        if not dataset.manifest.mapping or not path.is_file():
            return None
    except Outage:
        raise
    except UserError:  # Some servers refuse a request for a file that they do not have.
        return None
    from data_tools.packing.columns import Columns  # pyarrow takes long to import.

    return Columns(path)
