"""Find the files of a table from paths, URLs, folders and patterns, and tell which split each is."""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from data_tools.errors import UserError
from data_tools.packing.media_files import is_hidden
from data_tools.secrets import UrlParts
from data_tools.shards.record import BAD_ROW, Skip
from data_tools.sources.table import columnar
from data_tools.storage.location import Location, locate
from data_tools.storage.remote import WEB, Url
from data_tools.util import compression

MAX_FILES = 100_000
TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
# How Hugging Face names a split's files.
_SHARD = re.compile(r"(?P<name>.+?)-(?P<number>\d{5})-of-(?P<count>\d{5})\b")
_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ate|ation)?)?|dev|eval|test(ing)?)(?![a-z])", re.IGNORECASE
)
# What the `datasets` library keeps beside its tables.
_NOT_TABLES = re.compile(r"cache-.*\.arrow|(dataset_(infos?|dict)|state)\.json")


class Table(NamedTuple):
    """One file of a table."""

    file: Location
    # What its paths start from.
    root: Location
    split: str = ""
    # Goes before the ids that paths give, where tables in several folders may use the same paths.
    prefix: str = ""


def suffix_of(name: str) -> str:
    """Return a file's extension in lower case, with its dot, and not that of its compression."""
    stem, suffix = posixpath.splitext(name.lower())
    return posixpath.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix


def split_in(name: str) -> str:
    """Return the word for a split in a name such as `train2017` or `val.csv`, or "" if it has none."""
    found = _SPLIT.search(name)
    return found[0].lower() if found else ""


def find_tables(names: Sequence[str], root: Location | None) -> tuple[list[Table], list[Skip]]:
    """Expand what the user typed.

    Returns:
        The files, and a bad row for each numbered file that a folder lacks.
    """
    files: list[Location] = []
    missing: list[Skip] = []
    for place in (place for name in names for place in _expand_braces(name)):
        if _is_file(place):
            files.append(place)
        elif "*" in _path_of(place):
            files += _matching(place)
        else:
            found = _tables_in(place)
            files += found
            missing += _missing_shards(found)
    if len(set(files)) < len(files):
        raise UserError(f"{next(file for file in files if files.count(file) > 1)}: is named twice")
    tables = [
        Table(file, root or file.parent, split) for file, split in zip(files, _splits(files), strict=True)
    ]
    return [
        table._replace(prefix=prefix) for table, prefix in zip(tables, _prefixes(tables), strict=True)
    ], missing


def _expand_braces(name: str) -> list[Location]:
    place = locate(name)
    if "{" not in name or (isinstance(place, Path) and place.exists()):
        return [place]
    try:
        names = list(islice(braceexpand(name, False), MAX_FILES + 1))
    except ValueError:
        raise UserError(f"{name}: its braces do not match") from None
    if len(names) > MAX_FILES:
        raise UserError(f"{name}: names more than {MAX_FILES:,} files")
    return list(map(locate, names))


def _is_file(place: Location) -> bool:
    """Tell whether to read a place as one table. A missing one is reported when it is opened."""
    if isinstance(place, Path):
        return not place.is_dir() and (place.exists() or "*" not in str(place))
    return place.protocol in WEB or ("*" not in _path_of(place) and place.impatient().is_file())


def _path_of(place: Location) -> str:
    """Return a place without its URL's scheme, password or signature."""
    return UrlParts.of(place.text).place if isinstance(place, Url) else place.as_posix()


def _matching(pattern: Location) -> list[Location]:
    """Return the files that a pattern matches, sorted."""
    found = _glob(pattern)
    if not found:
        raise UserError(f"{pattern}: matches no file")
    return found


def _glob(pattern: Location) -> list[Location]:
    found: Sequence[Location]
    if isinstance(pattern, Url):
        try:
            found = pattern.glob()
        except FileNotFoundError:
            folder = str(pattern).partition("*")[0].rstrip("/")
            raise UserError(f"{folder}: does not exist, or needs a login that you have not given") from None
    else:
        found = list(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207 (it may be absolute)
    return sorted((file for file in found if not is_hidden(file.name)), key=str)


def _tables_in(folder: Location) -> list[Location]:
    """Return the tables at any depth of a folder: its Parquet or Arrow files, or failing those, its text."""
    everything = replace(folder, text=f"{folder.text}/**") if isinstance(folder, Url) else None
    files = _glob(everything or Path(glob.escape(str(folder)), "**"))
    for suffixes in (columnar.SUFFIXES, TEXT_SUFFIXES):
        found = [file for file in files if suffix_of(file.name) in suffixes]
        found = [file for file in found if not _NOT_TABLES.fullmatch(file.name)]
        if suffixes == TEXT_SUFFIXES:  # In an image folder, the other JSON files are no tables.
            found = list(filter(_is_metadata, found)) or found
        if found:
            _refuse_several_datasets(folder, found)
            return found
    raise UserError(f"{folder}: holds no Parquet, Arrow, CSV, TSV or JSON file")


def _is_metadata(file: Location) -> bool:
    return file.name.lower().startswith("metadata.")


def _refuse_several_datasets(folder: Location, files: list[Location]) -> None:
    """Refuse a folder in which one split has files of several kinds, or in several folders."""
    firsts: dict[str, Location] = {}
    for file, split in zip(files, _splits(files), strict=True):
        first = firsts.setdefault(split, file)
        is_elsewhere = file.parent != first.parent and not _is_metadata(file)
        if is_elsewhere or suffix_of(file.name) != suffix_of(first.name):
            raise UserError(
                f"{folder}: may hold several datasets, such as {first} and {file}. "
                "Name one's folder or files, or match all that you want with a pattern such as '**/*.parquet'"
            )


def _missing_shards(files: list[Location]) -> Iterator[Skip]:
    """Yield a bad row for each file that a series such as `train-00001-of-00008` lacks."""
    series = defaultdict(set)
    for file in files:
        found = _SHARD.match(file.name)
        if found:
            series[file.parent, found["name"], int(found["count"])].add(int(found["number"]))
    for (folder, name, count), numbers in series.items():
        first = int(count in numbers and 0 not in numbers)  # Some count from 1.
        for number in sorted(set(range(first, first + count)) - numbers):
            yield Skip(BAD_ROW, f"{folder}: has no file {name}-{number:05d}-of-{count:05d}")


def _splits(files: list[Location]) -> list[str]:
    """Return each file's split, from its name or its folder's. All are "" if they are of one split."""
    paths = _below_common_folder(files)
    splits = list(map(_split_of, paths))
    if len(set(splits)) == 1:
        return [""] * len(files)
    if "" in splits:
        named = files[next(at for at, split in enumerate(splits) if split)]
        raise UserError(f"{files[splits.index('')]}: is of no split, and {named} is; pack them one at a time")
    return splits


def _split_of(path: str) -> str:
    *folders, name = path.split("/")
    shard = _SHARD.match(name)
    if shard and shard["name"] != "data":
        return shard["name"]
    # `save_to_disk` writes SPLIT/data-00000-of-00001.arrow.
    names = [split_in(name), *map(split_in, reversed(folders)), *(folders[-1:] if shard else [])]
    return next(filter(None, names), "")


def _below_common_folder(places: Sequence[Location]) -> list[str]:
    """Return each place's path from the deepest folder that holds them all."""
    paths = [_path_of(place.absolute() if isinstance(place, Path) else place).lstrip("/") for place in places]
    top = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    return [path.removeprefix(top).lstrip("/") for path in paths]


def _prefixes(tables: list[Table]) -> list[str]:
    """Return each table's root, from the folder that holds all the roots of its split."""
    prefixes = {}
    for split in {table.split for table in tables}:
        roots = list({table.root for table in tables if table.split == split})
        for root, path in zip(roots, _below_common_folder([root / "_" for root in roots]), strict=True):
            prefixes[split, root] = path.removesuffix("_")
    return [prefixes[table.split, table.root] for table in tables]
