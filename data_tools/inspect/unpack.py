"""A dataset back to files, with a table that `ds-shard pack table` reads."""

import json
import os
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from data_tools.errors import BadSample
from data_tools.packing.media_files import has_extension
from data_tools.packing.replacing import SKIPPED
from data_tools.packing.skips import Budget, SkipLog
from data_tools.reader import Dataset, Sample
from data_tools.shards.mapping import parse_fields
from data_tools.shards.record import BAD_ROW, FIELDS_MEMBER, KEYFRAMES, VIDEOS, Skip
from data_tools.storage.overlap import check_apart
from data_tools.util import progress
from data_tools.util.files import naming, parse_json, plain_name, text_lines
from data_tools.util.folder_swap import replacing_folder

TABLE, CLASSES, MARK = "metadata.jsonl", "classes.txt", ".unpacked"
_MAX_PART_BYTES, _MAX_PARTS = 200, 12


def unpack(dataset: Dataset, out: Path, skip_bad: int = 0, overwrite: bool = False) -> None:
    check_apart(out, dataset.locations())
    skipped = SkipLog(Budget(skip_bad))
    # Where videos are also cut into clips, the clips would only repeat their frames.
    wanted = dataset.groups.get(VIDEOS, range(len(dataset)))
    with (
        replacing_folder(out, _written_in, overwrite) as folder,
        naming(out),
        (folder / TABLE).open("w", encoding="utf-8") as table,
        progress.progress("Unpacking", len(wanted)),
    ):
        if classes := dataset.manifest.attributes.get("classes"):
            (folder / CLASSES).write_text("".join(f"{name}\n" for name in classes), "utf-8", "replace")
        rows = (row for row in dataset.stored_order() if row in wanted)
        for _, group in groupby(dataset.samples(rows), lambda sample: sample.record):
            samples = list(group)
            try:
                table.writelines(f"{json.dumps(row)}\n" for row in _write_record(samples, folder))
            except BadSample as error:
                skipped.add(Skip(BAD_ROW, samples[0].describe(error)))
            progress.advance(len(samples))
        if skipped.counts:
            with (folder / SKIPPED).open("wb") as file:
                skipped.save(file)
        _list_files(folder)


def _list_files(folder: Path) -> None:
    """Note every file in the mark, so that --overwrite can tell them from those that the user adds."""
    with (folder / MARK).open("w", encoding="utf-8") as mark:
        for top, below, names in os.walk(folder):
            below.sort()
            for name in sorted(names):
                mark.write(json.dumps(Path(top, name).relative_to(folder).as_posix()) + "\n")


def _written_in(folder: Path) -> set[str] | None:
    """The files that unpacking wrote in a folder. Where the mark is empty, the table names them."""
    if not (folder / MARK).is_file():
        return None
    names = {str(name) for name in _json_lines(folder / MARK)}
    if not names:
        names = {MARK, TABLE, CLASSES, SKIPPED}
        for row in _json_lines(folder / TABLE):
            for column in ("media", "masks", "extras") if isinstance(row, dict) else ():
                names.update(map(str, row.get(column) or ()))
    return names


def _json_lines(path: Path) -> Iterator[Any]:
    return (parse_json(line, f"{path}, line {number}") for number, line in text_lines(path))


def _write_record(samples: list[Sample], folder: Path) -> list[dict[str, Any]]:
    """Returns a row for each sample."""
    first, rows = samples[0], [sample.fields for sample in samples]
    media, in_table = first.roles.media, first.roles.within_fields
    names = [name for name in first.members if name not in in_table]
    payloads = dict(zip(names, first.read(names), strict=True))

    stem = _safe(str(rows[0].get("id", "")))
    paths = _paths(stem, names, media)
    while len(set(paths.values())) < len(paths) or not all(_is_free(folder, path) for path in paths.values()):
        stem = (
            f"{_safe(stem.replace('/', '_'))}-{first.row}"
            if len(stem) < _MAX_PART_BYTES
            else f"row-{first.row}"
        )
        paths = {name: f"{stem}/{at}.{plain_name(name)}" for at, name in enumerate(names)}
    for name, path in paths.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with (folder / path).open("xb") as file:
            file.write(payloads[name])

    files = {
        "media": media,
        "masks": first.masks,
        "extras": [name for name in names if name not in media + first.masks],
    }
    columns: dict[str, Any] = {
        column: [paths[name] for name in chosen] for column, chosen in files.items() if chosen
    }
    if unused := _unused_annotations(samples):
        columns["other_annotations"] = unused
    return [
        {f"source_{name}" if name in files else name: value for name, value in row.items()} | columns
        for row in rows
    ]


def _paths(stem: str, names: list[str], media: list[str]) -> dict[str, str]:
    """A still or a video takes its id for a name, which restores a packed folder. A clip gets a folder."""
    if len(media) > 1:
        return {name: f"{stem}/{plain_name(name)}" for name in names}
    paths = {name: f"{stem}.{plain_name(name)}" for name in names}
    for name in media:
        paths[name] = (
            stem if has_extension(stem) and "." in stem else f"{stem}.{plain_name(name.rpartition('.')[2])}"
        )
    return paths


def _safe(name: str) -> str:
    """A relative path that stays inside the folder, whatever `name` holds."""
    parts = [plain_name(part) for part in re.split(r"[/\\]", name) if part.strip(". ")]
    return "/".join(parts[-_MAX_PARTS:]) or "sample"


def _is_free(folder: Path, path: str) -> bool:
    is_reserved = path.partition("/")[0] in (TABLE, CLASSES, SKIPPED)
    return not (
        is_reserved
        or any((folder / above).is_file() for above in Path(path).parents)
        or (folder / path).exists()
    )


def _unused_annotations(samples: list[Sample]) -> list[Any]:
    """Such as the captions after the first, which are stored but are not samples."""
    # Those of a recording, and of other key frames, belong to other windows.
    if samples[0].annotation < 0 or samples[0].tags or samples[0].group == KEYFRAMES:
        return []
    used = {sample.annotation for sample in samples}
    stored = parse_fields(*samples[0].read([FIELDS_MEMBER]))["annotations"]
    return [annotation for at, annotation in enumerate(stored) if at not in used]
