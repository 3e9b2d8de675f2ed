"""Find tars by name or pattern, and read their members from start to end with `tarfile`."""

import glob
import os
import posixpath
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from data_tools.errors import UserError
from data_tools.shards.mapping import MAX_FIELD_BYTES
from data_tools.shards.record import MAX_MEMBER_BYTES
from data_tools.storage.checksums import Checksummed
from data_tools.storage.location import Location, locate
from data_tools.storage.remote import WEB, Url

MAX_TARS = 1_000_000
_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


class KeyEnd(StrEnum):
    """Which dot of a file's name separates its sample's key from its member name."""

    FIRST_DOT = "first-dot"
    LAST_DOT = "last-dot"

    def split(self, path: str) -> tuple[str, str]:  # type: ignore[override]
        """Split a path into its sample's key and its member name. Dots in folders never count."""
        start = path.rfind("/") + 1
        dot = path.find(".", start) if self == self.FIRST_DOT else path.removesuffix(".gz").rfind(".", start)
        dot = path.find(".", start) if dot < 0 else dot
        return (path[:dot], path[dot + 1 :]) if dot >= 0 else (path, "")


class Member(NamedTuple):
    """One file of a tar."""

    path: str
    # Where its content starts, and the blocks of its header after the first.
    offset: int
    long_header: bytes
    payload: bytes
    # For a hard link, the earlier file whose content it shares.
    link: str = ""
    problem: str = ""


class DamagedTar(UserError):
    """A tar is cut short or corrupt. The members before the damage have already been yielded."""


def find_tars(patterns: Iterable[str], *, keep_missing: bool = False) -> list[Location]:
    """Expand paths, URLs, folders, globs and brace patterns such as `{000..099}.tar` into tars.

    With `keep_missing`, a local tar that is named but does not exist is in the list, as a remote one is.
    """
    found: list[Location] = []
    for pattern in patterns:
        locate(pattern)  # Refuses a command before its braces are looked at.
        try:
            is_literal = os.path.exists(pattern)  # noqa: PTH110 (a pattern may be too long for a Path's check)
            names = [pattern] if is_literal else list(islice(braceexpand(pattern, False), MAX_TARS + 1))
        except ValueError:
            raise UserError(f"{pattern}: its braces do not match") from None
        if len(names) > MAX_TARS:
            raise UserError(f"{pattern}: names more than {MAX_TARS:,} tars")
        for name in names:
            tars = _expand(locate(name))
            if not tars and keep_missing and name.lower().endswith(_ENDINGS) and "*" not in name:
                tars = [locate(name)]
            if not tars:
                raise UserError(f"{name}: no tar found")
            found += tars
    for tar, count in Counter(found).items():
        if count > 1:
            raise UserError(f"{tar}: is named twice")
    return found


def _expand(place: Location) -> Sequence[Location]:
    """Return the tar itself, or those that a folder holds or a glob matches, sorted."""
    found: Sequence[Location]
    if isinstance(place, Url):
        if place.protocol in WEB or (place.name.lower().endswith(_ENDINGS) and "*" not in place.text):
            return [place]
        found = (place if "*" in place.text else replace(place, text=f"{place}/*")).glob()
    elif place.is_file():
        return [place]
    else:
        found = list(place.iterdir() if place.is_dir() else map(Path, glob.glob(str(place))))  # noqa: PTH207
    return sorted(
        (tar for tar in found if tar.name.lower().endswith(_ENDINGS) and tar.name[0] != "."), key=str
    )


def compression_of(tar: Location) -> str | None:
    """Name a tar's compression, or return None. Its first bytes decide: gzipped tars are often `.tar`."""
    if isinstance(tar, Path):
        with tar.open("rb") as file:
            start = file.read(tarfile.BLOCKSIZE)
    else:
        start = tar.read_range(0, min(tarfile.BLOCKSIZE, tar.impatient().size()))
    if start[257:262] == b"ustar":
        return None
    return next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None)


class _HeaderReader:
    """A file for `tarfile` to read headers from, which limits their size and remembers their bytes.

    Left alone, `tarfile` reads a long name or an extended header whole, whatever size it claims.
    """

    def __init__(self, file: Checksummed) -> None:
        self._file = file
        self.tell, self.seek = file.tell, file.seek
        self.last = self.seen = b""

    def read(self, size: int) -> bytes:
        """Read part of a header."""
        if not 0 <= size <= MAX_FIELD_BYTES:
            raise tarfile.ReadError("an oversized header")
        self.last = self._file.read(size)
        self.seen += self.last
        return self.last


def members(file: Checksummed, origin: object) -> Iterator[Member]:
    """Yield a tar's files, but for hidden ones.

    Raises:
        DamagedTar: If the tar does not end properly. `tarfile` takes most damage for the end, so the end is
            checked here.
    """
    headers = _HeaderReader(file)
    last = None
    with suppress(tarfile.TarError, ValueError, RecursionError):
        tar = tarfile.TarFile(fileobj=headers, encoding="utf-8")  # type: ignore[arg-type]
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            path = posixpath.normpath(info.name)
            is_plain = info.isreg() and not info.issparse()
            header = headers.seen[info.offset - info.offset_data :]
            headers.seen = b""
            fits = is_plain and info.size <= MAX_MEMBER_BYTES
            payload = file.read(info.size) if fits else b""
            if file.seek(tar.offset) < tar.offset:
                raise DamagedTar(f"{origin}: is cut short at byte {file.tell():,}, inside {path}")
            last = path
            if info.isdir() or any(map(_is_hidden, path.split("/"))):
                continue
            problem = (
                f"is over the {MAX_MEMBER_BYTES >> 30} GiB limit" if is_plain else "is not a regular file"
            )
            link = posixpath.normpath(info.linkname) if info.islnk() else ""
            yield Member(
                path,
                info.offset_data,
                header[tarfile.BLOCKSIZE :],
                payload,
                link,
                "" if fits or link else problem,
            )
    stop = f"byte {file.tell():,}, after {last}"
    if len(headers.last) < tarfile.BLOCKSIZE and last:
        raise DamagedTar(f"{origin}: is cut short at {stop}")
    if headers.last != bytes(tarfile.BLOCKSIZE) or any(chunk.strip(b"\0") for chunk in iter(file.read, b"")):
        raise DamagedTar(f"{origin}: is damaged near {stop}" if last else f"{origin}: is not a tar")


def _is_hidden(part: str) -> bool:
    return (part.startswith(".") and part != "..") or part == "__MACOSX" or (part[:2] == part[-2:] == "__")


def detect_key_end(paths: Sequence[str]) -> KeyEnd:
    """Choose the dot at which keys end, by which one gives samples the same members.

    WebDataset ends a key at the first dot, which merges `cat.1.jpg` and `cat.2.jpg` into one sample.
    """
    first, last = (_member_sets(paths, end) for end in KeyEnd)
    if first == last:
        return KeyEnd.FIRST_DOT
    usual, count = Counter(last).most_common(1)[0]
    if count < 0.75 * len(last):
        return KeyEnd.FIRST_DOT
    names_recur = len(first) > 1 and bool(frozenset.intersection(*first))
    return KeyEnd.FIRST_DOT if names_recur and len(usual) == 1 else KeyEnd.LAST_DOT


def _member_sets(paths: Iterable[str], end: KeyEnd) -> list[frozenset[str]]:
    """Return the member names of each sample, if keys end at `end`."""
    samples = defaultdict(set)
    for key, name in map(end.split, paths):
        samples[key].add(name.lower())
    return [frozenset(names) for names in samples.values()]
