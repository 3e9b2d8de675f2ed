"""Find the file of a conversation's picture, which may be named by a path or embedded in its row."""

import os
from pathlib import Path
from typing import Any

import xxhash

from data_tools.errors import BadSample, placed
from data_tools.media import pictures
from data_tools.sources import embedded
from data_tools.storage.location import Location
from data_tools.storage.remote import Url
from data_tools.util.files import naming

# The keys under which Hugging Face, transformers and OpenAI put a picture, in order of preference.
_CONTENT_KEYS = ("bytes", "base64")
_NAME_KEYS = ("image", "image_url", "url", "path")


def image_in(holder: dict[str, Any]) -> Any:
    """Return the picture that an object holds or names, or None if it has none."""
    for key in _CONTENT_KEYS:
        content = holder.get(key)
        if content:
            return embedded.from_base64(content) if isinstance(content, str) else content
    return next((holder[key] for key in _NAME_KEYS if holder.get(key)), None)


def image_file(image: Any, root: Location, scratch: Path) -> str:
    """Return the path of a picture's file. Only URLs below a remote `root` are ever fetched.

    Args:
        image: A path, a `data:` URL, the picture's bytes, or an object that holds one of those.
        root: What a relative path starts from.
        scratch: The folder in which embedded pictures are saved, so that they do not fill the memory.
    """
    if isinstance(image, dict):
        return image_file(image_in(image), root, scratch)
    if isinstance(image, bytes):
        return _save(image, scratch)
    if not isinstance(image, str) or not image.strip():
        raise BadSample(f"expected a picture's path or bytes, not {str(image)[:60]!r}")
    if image.startswith("data:"):
        return _save(embedded.from_base64(image), scratch)
    name = image.strip().removeprefix("file://")
    if isinstance(root, Url):
        return _save(embedded.download(embedded.below(root, name)), scratch)
    if "://" in name:
        raise BadSample(f"{name[:300]}: URLs are not downloaded; save the picture, and give its path")
    path = str(root / name)
    if os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises for a name that is too long)
        raise BadSample(f"{path}: is a folder, not a picture")
    return path


def _save(payload: bytes, scratch: Path) -> str:
    """Check an embedded picture, save it under the hash of its content, and return the path.

    A file that a killed command saved is left alone, so the shards that were made from it can be kept.
    """
    path = scratch / xxhash.xxh3_128_hexdigest(payload)
    if not path.is_file() or path.stat().st_size != len(payload):
        with placed("an embedded picture"):
            pictures.checked(payload)
        scratch.mkdir(parents=True, exist_ok=True)
        with naming(path):
            path.write_bytes(payload)
        os.utime(path, (0, 0))  # Its name says what it holds, so every `--part` takes it for the same file.
    return str(path)
