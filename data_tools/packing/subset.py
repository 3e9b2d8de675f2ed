"""Write a subset of a dataset, as a new index over the same tars."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import groupby
from pathlib import Path

from data_tools.errors import BadSample, UserError
from data_tools.packing.assembly import Assembly
from data_tools.packing.conditions import Condition
from data_tools.packing.contents import ContentsBuilder
from data_tools.packing.ids_and_classes import id_text
from data_tools.packing.output import open_output
from data_tools.packing.skips import Budget, SkipLog
from data_tools.reader import Dataset, Sample
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.storage.location import Location, reference
from data_tools.storage.overlap import check_no_overlap
from data_tools.util import progress
from data_tools.util.lists import read_ids


def write_subset(
    dataset: Dataset,
    out: Location,
    ids: Path | None,
    conditions: Sequence[Condition],
    *,
    invert: bool = False,
    skip_bad: int = 0,
    overwrite: bool = False,
) -> None:
    """Index the samples that are listed in `ids` and meet every condition.

    Args:
        dataset: The dataset to choose from.
        out: The folder for the subset.
        ids: A file with one id on each line, or None for every id.
        conditions: Tests of the samples' fields.
        invert: Keep all the other samples instead.
        skip_bad: How many unreadable samples and unknown ids to tolerate.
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
        chosen = _choose(dataset, ids, conditions, assembly.skipped, invert=invert)
        for shard, samples in groupby(chosen, lambda sample: sample.shard):
            contents = ContentsBuilder()
            for _, group in groupby(samples, lambda sample: sample.record):
                of_record = list(group)
                members = [(name, *place[1:]) for name, place in of_record[0].places.items()]
                rows = [(sample.annotation, set(sample.fields)) for sample in of_record]
                contents.add(of_record[0].group, members, rows, of_record[0].tags)
            file = replace(dataset.manifest.shards[shard], name=reference(dataset.files.path(shard), out))
            assembly.add(contents.finish(file))
        if not assembly.manifest.records:
            raise UserError(f"{dataset.path}: no sample is left in this subset")
        assembly.manifest.mapping = dataset.manifest.mapping
        assembly.manifest.attributes = dataset.manifest.attributes
        output.publish(assembly.finish())


def _check_field(dataset: Dataset, field: str) -> None:
    """Refuse a field that no sample has, and suggest the nearest name."""
    known = list(dataset.manifest.fields)
    if field not in known and field.partition(".")[0] not in known:
        near = get_close_matches(field.lower(), known, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"its fields are {known}"
        raise UserError(f"{dataset.path}: no sample has a field {field!r}; {hint}")


def _choose(
    dataset: Dataset, ids: Path | None, conditions: Sequence[Condition], skipped: SkipLog, *, invert: bool
) -> Iterator[Sample]:
    """Yield the subset's samples in stored order, and log each listed id that matches none."""
    lines = {text: number for number, text in read_ids(ids)} if ids else {}
    found: set[str] = set()
    with progress.progress("Choosing", len(dataset)):
        for sample in dataset.samples(dataset.stored_order(), fields_only=True):
            progress.advance()
            try:
                name = id_text(sample.fields.get("id"))
            except BadSample as error:
                skipped.add(Skip(BAD_ROW, sample.describe(error)))
                continue
            if name in lines:
                found.add(name)
            is_listed = not ids or name in lines
            if invert != (is_listed and all(condition.holds(sample.fields) for condition in conditions)):
                yield sample
    for position, (name, number) in enumerate(lines.items()):
        is_header = position == 0 and name.lower() == "id"
        if name not in found and not is_header:
            skipped.add(Skip(BAD_ROW, f"{ids}, line {number}: no sample has the id {name[:60]!r}"))
