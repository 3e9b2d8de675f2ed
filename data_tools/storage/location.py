"""Treat local paths and URLs alike."""

import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from data_tools import secrets
from data_tools.errors import UserError
from data_tools.storage.remote import WEB, RemoteOptions, Url
from data_tools.util.files import read_limited, too_large

Location = Path | Url

# A manifest is not trusted, so it may name shards only with these protocols, or with its own.
_STORES = ("s3", "gs", "az", "abfs", *WEB)


def locate(place: str | os.PathLike[str] | Url, options: RemoteOptions | None = None) -> Location:
    """Turn what a user typed into a Path or a Url. A Url gets `options`, and its secrets are remembered."""
    if isinstance(place, Url):
        return Url(place.text, options or place.options)
    text = os.fspath(place)
    if text.lower().startswith("pipe:") or re.match(r"\w+::", text):
        raise UserError(f"{text}: commands and chained URLs are never run; give a path or a plain URL")
    url = re.fullmatch(r"(?P<protocol>[A-Za-z][\w+.-]+)://(?P<rest>.*)", text)
    if not url:
        return Path(text)
    if url["protocol"].lower() == "file":
        return Path(unquote(url["rest"]))
    parts = secrets.UrlParts.of(f"{url['protocol'].lower()}://{url['rest']}")
    text = str(replace(parts, place=parts.place.rstrip("/")))
    secrets.remember(text)
    return Url(text, options or RemoteOptions())


def read_whole(file: Location, limit: int) -> bytes:
    """Read a small local or remote file, refusing one of more than `limit` bytes."""
    if isinstance(file, Path):
        return read_limited(file, limit)
    if file.size() > limit:
        raise too_large(file, limit)
    return file.read_bytes()


def size_of(file: Location) -> int:
    """Return a file's size in bytes."""
    return file.stat().st_size if isinstance(file, Path) else file.size()


def stamp_of(file: Location) -> tuple[int, int]:
    """Return a file's size and modification time (0 for a URL), to notice changes without reading it."""
    return size_of(file), file.stat().st_mtime_ns if isinstance(file, Path) else 0


def names_in(folder: Location) -> list[str]:
    """Return the sorted names in a folder, or none if the folder does not exist."""
    try:
        return sorted(child.name for child in folder.iterdir())
    except FileNotFoundError:
        return []


def reference(file: Location, folder: Location) -> str:
    """Return the name by which a manifest in `folder` refers to `file`.

    The name is relative if the two are neighbours, so that they can move together. A URL loses its secrets.
    """
    if isinstance(file, Path):
        if isinstance(folder, Url):
            raise UserError(f"{folder}: a remote index cannot use local tars such as {file}")
        file = file.parent.resolve() / file.name
        folder = folder.resolve()
    if str(file).startswith((f"{folder}/", f"{folder.parent}/")):
        return posixpath.relpath(str(file), str(folder))
    return str(file)


def follow(name: str, folder: Location, options: RemoteOptions) -> Location:
    """Return the file that a manifest in `folder` refers to by `name`. This is the inverse of `reference`."""
    if "://" not in name:
        return folder / name
    found = locate(name, options)
    if isinstance(found, Path) or found.protocol not in (*_STORES, getattr(folder, "protocol", None)):
        raise UserError(
            f"{folder}: its manifest names {name}, which is not in a kind of store that it may use"
        )
    return found
