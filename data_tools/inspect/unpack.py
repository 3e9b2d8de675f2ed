"""Write a dataset back to files, with a table of fields that `ds-shard pack table` reads."""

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
from data_tools.storage.overlap import check_no_overlap
from data_tools.util import progress
from data_tools.util.files import naming, parse_json, plain_name, text_lines
from data_tools.util.folder_swap import replacing_folder

TABLE = "metadata.jsonl"
CLASSES = "classes.txt"
# Lists every file that was written.
MARK = ".unpacked"
_MAX_STEM_LENGTH = 200
_MAX_FOLDER_DEPTH = 12


def unpack_dataset(dataset: Dataset, out: Path, *, skip_bad: int, overwrite: bool) -> None:
    """Write every sample's files and a table of their fields into `out`, which appears whole or not at all.

    Args:
        dataset: What to unpack.
        out: A new or empty folder, or with `overwrite`, an earlier output.
        skip_bad: How many unreadable records may be left out.
        overwrite: Whether to replace an earlier output. The user's own files in it are kept.
    """
    check_no_overlap(out, dataset.locations())
    skipped = SkipLog(Budget(skip_bad))
    # Where videos are also cut into clips, the clips would only repeat their frames.
    wanted = dataset.groups.get(VIDEOS, range(len(dataset)))
    with (
        replacing_folder(out, _written_in, overwrite=overwrite) as folder,
        naming(out),
        (folder / TABLE).open("w", encoding="utf-8") as table,
        progress.progress("Unpacking", len(wanted)),
    ):
        classes = dataset.manifest.attributes.get("classes")
        if classes:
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
    """List every file in MARK, so that `--overwrite` can tell them from those that the user adds."""
    with (folder / MARK).open("w", encoding="utf-8") as mark:
        for top, subfolders, names in os.walk(folder):
            subfolders.sort()
            for name in sorted(names):
                mark.write(json.dumps(Path(top, name).relative_to(folder).as_posix()) + "\n")


def _written_in(folder: Path) -> set[str] | None:
    """Return the files that unpacking wrote in a folder, or None if it wrote none there.

    The first release left MARK empty. The table then names the files.
    """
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
    """Iterate over the values of a JSON Lines file."""
    return (parse_json(line, f"{path}, line {number}") for number, line in text_lines(path))


def _write_record(samples: list[Sample], folder: Path) -> list[dict[str, Any]]:
    """Write the files of one record, and return a table row for each of its samples."""
    first = samples[0]
    rows = [sample.fields for sample in samples]
    media = first.roles.media
    names = [name for name in first.members if name not in first.roles.within_fields]
    payloads = dict(zip(names, first.read(names), strict=True))

    stem = _safe_path(str(rows[0].get("id", "")))
    paths = _paths(stem, names, media)
    # If any path is taken, the record gets a folder of its own, with its row number in the name.
    while len(set(paths.values())) < len(paths) or not all(_is_free(folder, path) for path in paths.values()):
        stem = (
            f"{_safe_path(stem.replace('/', '_'))}-{first.row}"
            if len(stem) < _MAX_STEM_LENGTH
            else f"row-{first.row}"
        )
        paths = {name: f"{stem}/{index}.{plain_name(name)}" for index, name in enumerate(names)}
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
    unused = _unused_annotations(samples)
    if unused:
        columns["other_annotations"] = unused
    # A field that is named like a column of files gets a prefix.
    return [
        {f"source_{name}" if name in files else name: value for name, value in row.items()} | columns
        for row in rows
    ]


def _paths(stem: str, names: list[str], media: list[str]) -> dict[str, str]:
    """Choose a relative path for each member of a record.

    A still or a video is named after its id, which restores a folder that was packed. A clip gets a folder.
    """
    if len(media) > 1:
        return {name: f"{stem}/{plain_name(name)}" for name in names}
    paths = {name: f"{stem}.{plain_name(name)}" for name in names}
    for name in media:
        paths[name] = (
            stem if has_extension(stem) and "." in stem else f"{stem}.{plain_name(name.rpartition('.')[2])}"
        )
    return paths


def _safe_path(name: str) -> str:
    """Turn an id into a relative path that stays inside the output, whatever the id holds."""
    parts = [plain_name(part) for part in re.split(r"[/\\]", name) if part.strip(". ")]
    return "/".join(parts[-_MAX_FOLDER_DEPTH:]) or "sample"


def _is_free(folder: Path, path: str) -> bool:
    """Return whether a new file can be written at `path` without clashing with any other."""
    is_reserved = path.partition("/")[0] in (TABLE, CLASSES, SKIPPED)
    return not (
        is_reserved
        or any((folder / parent).is_file() for parent in Path(path).parents)
        or (folder / path).exists()
    )


def _unused_annotations(samples: list[Sample]) -> list[Any]:
    """Return the record's annotations that are stored but are not samples, such as extra captions."""
    # The other annotations of a touch recording, or of a video with key frames, belong to other samples.
    if samples[0].annotation < 0 or samples[0].tags or samples[0].group == KEYFRAMES:
        return []
    used = {sample.annotation for sample in samples}
    stored = parse_fields(*samples[0].read([FIELDS_MEMBER]))["annotations"]
    return [annotation for index, annotation in enumerate(stored) if index not in used]
