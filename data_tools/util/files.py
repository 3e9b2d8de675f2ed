"""Read files as people save them, and write files that appear whole or not at all."""

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from data_tools.errors import UserError
from data_tools.util.compression import decompressed
from data_tools.util.work_folder import holding

MAX_SETTINGS_BYTES = 16 << 20
# YAML and Hjson are parsed in Python, at seconds per megabyte.
MAX_YAML_BYTES = 1 << 20
MAX_LINE_LENGTH = 16 << 20
MAX_NESTING = 32
MAX_SETTINGS_VALUES = 1_000_000
_MAX_NAME_BYTES = 100


def is_utf16(path: Path) -> bool:
    """Return whether a text file is in UTF-16, and so cannot be split into lines as bytes."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)).startswith("utf-16")


def too_large(file: object, limit: int) -> UserError:
    """Build the error for a file of more than `limit` bytes."""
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
    """Open UTF-8 or UTF-16 text with any line ending, with or without a byte-order mark or compression."""
    with path.open("rb") as raw, decompressed(raw, path) as plain, as_text(plain, path) as file:
        yield file


@contextmanager
def as_text(raw: io.BufferedReader, path: object) -> Iterator[TextIO]:
    """Wrap an open file as text, and name `path` if it is not valid in its encoding."""
    try:
        # This call only looks at the first bytes, and serves any Unicode text as well as JSON.
        yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise UserError(f"{path}: not UTF-8 text near {near!r}; save the file as UTF-8") from None


def read_text(path: Path, limit: int) -> str:
    """Read a whole text file as `open_text` does, refusing one of more than `limit` bytes."""
    with as_text(io.BufferedReader(io.BytesIO(read_limited(path, limit))), path) as file:
        return file.read()


def text_lines(path: Path, longest: int = MAX_LINE_LENGTH) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number from 1. Refuse one of over `longest` characters."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
            if len(line) > longest and not line.endswith("\n"):
                raise UserError(f"{path}, line {number}: longer than the limit of {longest:,} characters")
            if line.strip():
                yield number, line.rstrip().lstrip(" ")  # A leading tab marks an empty first cell.


def parse_yaml(text: str, origin: object) -> Any:
    """Parse YAML safely, within limits on size and nesting. `origin` names the text in errors."""
    from data_tools.util import yaml_text

    if len(text) > MAX_YAML_BYTES:
        raise too_large(origin, MAX_YAML_BYTES)
    try:
        value = yaml_text.load(text, origin)
    except RecursionError:
        raise UserError(f"{origin}: nested more than {MAX_NESTING} levels deep") from None
    check_nesting(value, origin)
    return value


def parse_json(text: str, origin: object) -> Any:
    """Parse JSON, refusing deep nesting and a key with two values. `origin` names the text in errors."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Build an object from its keys and values. A key may repeat only with the same value."""
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) != value and value == value:  # NaN differs from itself.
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
    """Raise UserError if dicts and lists are nested too deeply, or hold too many values.

    Values are counted because YAML aliases can expand a short file without bound.
    """
    level = [value]
    seen = 0
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        seen += sum(map(len, containers))
        if seen > MAX_SETTINGS_VALUES:
            raise UserError(f"{origin}: holds more than {MAX_SETTINGS_VALUES:,} values")
        level = list(
            chain.from_iterable(item.values() if isinstance(item, dict) else item for item in containers)
        )
    raise UserError(f"{origin}: nested more than {MAX_NESTING} levels deep")


def read_settings(path: Path, parse: Callable[[str, Path], Any] | None = None) -> dict[str, Any]:
    """Read a small file of keys and values. It is JSON or YAML by its name, unless `parse` is given."""
    usual_parser = parse_json if path.suffix.lower() == ".json" else parse_yaml
    settings = (parse or usual_parser)(read_text(path, MAX_SETTINGS_BYTES), path)
    if not isinstance(settings, dict):
        raise UserError(f"{path}: expected keys and values at the top level")
    return settings


def check_format(header: dict[str, Any], name: str, newest: int, path: object) -> None:
    """Raise UserError unless a file's header has the format `name` and a version up to `newest`."""
    if header.get("format") != name or not isinstance(header.get("version"), int):
        raise UserError(f"{path}: not a {name} file")
    if header["version"] > newest:
        raise UserError(
            f"{path}: format version {header['version']} is newer than this release reads ({newest}); "
            "upgrade ds-train"
        )


def plain_name(text: str) -> str:
    """Turn any text into a short, safe file name with no folders in it."""
    plain = re.sub(r"^[.-]|[\x00-\x1f\x7f/\\:]", "_", text)
    return plain.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to an OSError that names no file, such as that of a full disk during a write."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Write a text file so that a crash leaves either its old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    with naming(path):
        partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)
    sync(path.parent)


@contextmanager
def new_file(out: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes `out` if the block succeeds. A killed try's leftovers are cleared."""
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
