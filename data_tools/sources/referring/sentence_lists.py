"""Read the CSV files of A2D-Sentences and JHMDB-Sentences, whose columns are known by their order."""

import re
from collections import defaultdict
from collections.abc import Generator, Sequence
from itertools import filterfalse
from pathlib import Path

from data_tools.errors import BadSample, UserError
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.sources.table.rows import read_rows

# Each row's place and cells, by its video.
ByVideo = dict[str, list[tuple[str, dict[str, str]]]]


def read_by_video(file: Path, columns: Sequence[str]) -> Generator[Skip, None, ByVideo]:
    """Yield a file's bad rows, and return the others grouped by video. No cell may be empty."""
    if not file.is_file():
        raise UserError(f"{file}: no such file; name the dataset's top folder")
    found: ByVideo = defaultdict(list)
    for number, row in read_rows(file, (), columns):
        place = f"{file}, row {number}"
        if isinstance(row, BadSample):
            yield Skip(BAD_ROW, f"{place}: {row}")
        elif not all(map(row.get, columns)):
            yield Skip(BAD_ROW, f"{place}: has no {next(filterfalse(row.get, columns))}")
        elif not re.fullmatch(r"\ufeff?video[ _]?(id|name)?", str(row["video"]).lower()):  # A header.
            found[str(row["video"])].append((place, {name: str(row[name]) for name in columns}))
    return found
