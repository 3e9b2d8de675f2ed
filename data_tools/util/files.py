"""Read files as people save them, and write files that appear whole or not at all."""

import codecs
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import yaml

from data_tools.errors import UserError
from data_tools.util.work_folder import holding

MAX_SETTINGS_BYTES = 16 << 20
# YAML and Hjson are parsed in Python, at seconds per megabyte.
MAX_YAML_BYTES = 1 << 20
MAX_LINE_LENGTH = 16 << 20
MAX_NESTING = 32
MAX_SETTINGS_VALUES = 1_000_000
_MAX_NAME_BYTES = 100
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def is_utf16(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in _UTF16_MARKS


def too_large(file: object, limit: int) -> UserError:
    return UserError(f"{file}: larger than the {limit >> 20:,} MiB limit for such a file")


def read_limited(path: Path, limit: int) -> bytes:
    """Read a whole file, refusing one of more than `limit` bytes."""
    if path.stat().st_size > limit:
        raise too_large(path, limit)
    with path.open("rb") as file:
        content = file.read(limit + 1)  # A pipe has no size.
    if len(content) > limit:
        raise too_large(path, limit)
    return content


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8 or UTF-16 text with any line ending, with or without a byte-order mark."""
    try:
        with path.open("rb") as raw:  # Only once, or a pipe would lose its start.
            encoding = "utf-16" if raw.peek(2).startswith(_UTF16_MARKS) else "utf-8-sig"
            with io.TextIOWrapper(raw, encoding) as file:
                yield file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise UserError(f"{path}: not UTF-8 text near {near!r}; save the file as UTF-8") from None


def read_text(path: Path, limit: int) -> str:
    """Read a whole text file as `open_text` does, refusing one of more than `limit` bytes."""
    if path.stat().st_size > limit:
        raise too_large(path, limit)
    with open_text(path) as file:
        text = file.read(limit + 1)  # A pipe has no size.
    if len(text) > limit:
        raise too_large(path, limit)
    return text


def text_lines(path: Path, longest: int = MAX_LINE_LENGTH) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number from 1. One of over `longest` characters is refused."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
            if len(line) > longest and not line.endswith("\n"):
                raise UserError(f"{path}, line {number}: longer than the limit of {longest:,} characters")
            if line.strip():
                yield number, line.rstrip().lstrip(" ")  # A leading tab marks an empty first cell.


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, origin: object) -> Any:
    if len(text) > MAX_YAML_BYTES:
        raise too_large(origin, MAX_YAML_BYTES)
    try:
        value = yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: invalid YAML: {error.problem}{_odd_space(text, error)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin}: invalid YAML: {error}") from None
    except RecursionError:
        raise UserError(f"{origin}: nested more than {MAX_NESTING} levels deep") from None
    check_nesting(value, origin)
    return value


def _odd_space(text: str, error: yaml.MarkedYAMLError) -> str:
    """Name a cause that cannot be seen, on the line of the error or the one before."""
    stop = error.problem_mark.line + 1 if error.problem_mark else 0
    near = "".join(text.split("\n")[max(0, stop - 2) : stop])
    if "\xa0" in near:
        return "; there is a no-break space on this line or the one before, where YAML needs a plain one"
    return "; YAML takes spaces, not tabs" if "\t" in near else ""


def parse_json(text: str, origin: object) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) != value and value == value:
                raise UserError(f"{origin}: {key!r} is set twice")
        return mapping

    try:
        value = json.loads(text, object_pairs_hook=unique)
    except ValueError as error:
        raise UserError(f"{origin}: invalid JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{origin}: nested more than {MAX_NESTING} levels deep") from None
    check_nesting(value, origin)
    return value


def check_nesting(value: Any, origin: object) -> None:
    """Also counts values, because YAML aliases can expand a short file without bound."""
    level, seen = [value], 0
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        seen += sum(map(len, containers))
        if seen > MAX_SETTINGS_VALUES:
            raise UserError(f"{origin}: holds more than {MAX_SETTINGS_VALUES:,} values")
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise UserError(f"{origin}: nested more than {MAX_NESTING} levels deep")


def read_settings(path: Path, parse: Callable[[str, Path], Any] | None = None) -> dict[str, Any]:
    """A small file of keys and values. It is JSON or YAML, by its name, unless `parse` is given."""
    text = read_text(path, MAX_SETTINGS_BYTES)
    settings = (parse or (parse_json if path.suffix.lower() == ".json" else parse_yaml))(text, path)
    if not isinstance(settings, dict):
        raise UserError(f"{path}: expected keys and values at the top level")
    return settings


def check_format(header: dict[str, Any], name: str, newest: int, path: object) -> None:
    if header.get("format") != name or not isinstance(header.get("version"), int):
        raise UserError(f"{path}: not a {name} file")
    if header["version"] > newest:
        raise UserError(
            f"{path}: format version {header['version']} is newer than this release reads ({newest}); "
            "upgrade ds-train"
        )


def plain_name(text: str) -> str:
    """One part of a path, whatever `text` holds."""
    plain = re.sub(r"^[.-]|[\x00-\x1f\x7f/\\:]", "_", text)
    return plain.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Errors from an open file, such as a full disk, do not say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with naming(path):
        partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)
    sync(path.parent)


@contextmanager
def new_file(out: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes `out` if the block succeeds, clearing a killed try's."""
    work = out.with_name(f".{out.name}.unfinished")
    with holding(work, out, is_worth_keeping=lambda: False):
        if out.is_dir():
            raise UserError(f"{out}: is a folder; name a new file")
        if out.exists() and not overwrite:
            raise UserError(f"{out}: already exists; name a new file, or pass --overwrite")
        scratch = work / f"new-{out.name}"
        yield scratch
        if out.exists():
            sync(scratch)  # Otherwise a power cut could take both the old file and the new.
        scratch.replace(out)
