"""Find the tars that a download lacks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from data_tools.errors import UserError
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.storage.location import Location
from data_tools.util.parallel import threaded_map

GAP = "gap in the numbers"
# The last number in a file's name, with what comes before and after it.
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)")
_REQUESTS = 32


def first_present(tars: Sequence[Location], skip_bad: int) -> Location:
    """Return the first tar that exists, or raise UserError if none does among those that might be skipped."""
    for tar in islice(tars, skip_bad + 1):
        if (tar if isinstance(tar, Path) else tar.impatient()).is_file():
            return tar
    advice = "; pass --skip-bad N to leave out up to N missing tars" if len(tars) > skip_bad + 1 else ""
    raise UserError(f"{tars[0]}: no tar found{advice}")


def missing_tars(tars: Sequence[Location]) -> Iterator[tuple[Location, Skip]]:
    """Yield each of these tars that does not exist, with the bad row that it counts as."""
    threads = 1 if all(isinstance(tar, Path) for tar in tars) else _REQUESTS
    for tar, exists in zip(tars, threaded_map(lambda tar: tar.is_file(), tars, threads), strict=True):
        if not exists:
            yield tar, Skip(BAD_ROW, f"{tar}: no tar found")


def gaps(tars: Sequence[Location]) -> Iterator[Skip]:
    """Yield a note for each number that a folder of numbered tars lacks, though nobody named it.

    Numbers with more gaps than tars, such as dates, are not taken for a series.
    """
    series = defaultdict(set)
    for tar in tars:
        found = _NUMBERED.fullmatch(tar.name)
        if found:
            series[tar.parent, found[1], len(found[2]), found[3]].add(int(found[2]))
    for (folder, before, digits, after), numbers in series.items():
        span = range(min(numbers), max(numbers) + 1)
        if len(span) <= 2 * len(numbers):
            unnamed = [folder / f"{before}{at:0{digits}d}{after}" for at in span if at not in numbers]
            yield from (skip._replace(cause=GAP) for _, skip in missing_tars(unnamed))
