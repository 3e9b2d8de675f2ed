"""Read a cell that holds a file, or that names one beside a remote table."""

import base64
import posixpath
from typing import Any
from urllib.parse import unquote

from data_tools.errors import BadSample
from data_tools.secrets import UrlParts
from data_tools.shards.record import MAX_MEMBER_BYTES
from data_tools.storage.remote import WEB, Url

# The starts of a `data:` URL, and of a JPEG and a PNG in base64.
_BASE64_STARTS = ("data:image/", "data:video/", "/9j/", "iVBORw0KGgo")


def is_embedded(cell: Any) -> bool:
    """Tell whether a cell is a file's bytes, their base64, or Hugging Face's `{bytes, path}`."""
    if isinstance(cell, str):
        return cell.startswith(_BASE64_STARTS) and "." not in cell.rpartition(",")[2]
    return isinstance(cell, bytes) or (
        isinstance(cell, dict) and bool(cell) and cell.keys() <= {"bytes", "path"}
    )


def bytes_of(cell: Any) -> bytes | None:
    """Return the file that a cell holds, or None if it only names one."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(content, str) and content and is_embedded(cell):
        return from_base64(content)
    return content if isinstance(content, bytes) else None


def name_of(cell: Any) -> str:
    """Return the path that a cell gives, or "" if it has none."""
    name = cell.get("path") if isinstance(cell, dict) else cell
    return name.strip() if isinstance(name, str) and not is_embedded(name) else ""


def from_base64(text: str) -> bytes:
    """Decode base64, with or without the start of a `data:` URL."""
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except ValueError as error:
        raise BadSample(f"an embedded picture is not valid base64: {error}") from None


def below(root: Url, name: str) -> Url:
    """Return the file that a path or a URL names in a remote folder.

    A table is somebody else's data, so it cannot send requests, or the user's password, anywhere else.
    """
    parts = UrlParts.of(root.text)
    folder = f"{parts.scheme}{parts.place.rstrip('/')}/"
    relative = name.replace("\\", "/")
    if relative.startswith(folder):
        relative = relative.removeprefix(folder)
        relative = unquote(relative) if root.protocol in WEB else relative
    if "://" in relative or posixpath.normpath(relative).partition("/")[0] in ("", ".."):
        raise BadSample(
            f"{name[:300]}: is not below {root}, so it is not downloaded; --root names that folder"
        )
    return root / relative


def download(file: Url) -> bytes:
    """Download a whole file. A missing or oversized one is a `BadSample`."""
    try:
        if file.size() > MAX_MEMBER_BYTES:
            raise BadSample(f"{file}: over the {MAX_MEMBER_BYTES >> 30} GiB limit for a file")
        return file.read_bytes()
    except FileNotFoundError as error:
        raise BadSample(f"{file}: {error.strerror}") from None
