"""Decide which members of a sample are its frames, masks and video, and which give its fields.

A mapping is a dict from a role or a field to member patterns, separated by `;`, such as
`{"frames": "jpg;png", "caption": "txt"}`. The first pattern that matches any member wins. `PATTERN:KEY` takes
one value out of a JSON member, and the member that is mapped to `json` gives all of its values.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pydantic_core

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures, videos
from data_tools.shards.record import FIELDS_MEMBER, group_of

MAX_FIELD_BYTES = 16 << 20
MEDIA = ("frames", "masks", "video")
# The mapping of the shards that `ds-shard pack` writes.
PACKED = {"frames": "frame*", "masks": "mask*", "video": "video.*", "json": FIELDS_MEMBER}
# The commonest extensions. A manifest names the others only if its tars use one: see `trimmed`.
_COMMON = {
    "frames": ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "jpe", "jfif"),
    "video": ("mp4", "mov", "m4v", "webm", "mkv", "avi"),
}


def _patterns(*extension_lists: Iterable[str]) -> str:
    """Return the patterns for members with these extensions, those of an earlier list first."""
    patterns = (prefix + name for names in extension_lists for prefix in ("", "*.") for name in names)
    return ";".join(dict.fromkeys(patterns))


# The default mapping for tars that another tool wrote.
USUAL = {
    "frames": _patterns(_COMMON["frames"], pictures.EXTENSIONS),
    "masks": "mask*.png;seg*.png",
    "video": _patterns(_COMMON["video"], videos.EXTENSIONS),
    "json": "json;json.gz",
    "caption": "txt;text;caption;txt.gz",
    "label": "cls",
}
_INTEGER_EXTENSIONS = ("cls", "cls2", "index", "inx")


class Roles(NamedTuple):
    """The names of a sample's members, sorted by what they are for."""

    frames: tuple[str, ...]
    masks: tuple[str, ...]
    video: str | None
    # Each field, the member that gives it, and the key inside that member, if any.
    sources: tuple[tuple[str, str, str], ...]

    @property
    def group(self) -> str:
        """The kind of sample that these members make, such as `"stills"` or `"clips"`."""
        return group_of(len(self.frames), self.video is not None)

    @property
    def media(self) -> list[str]:
        """The name of the video's member, or else those of the frames."""
        return [self.video] if self.video else list(self.frames)

    @property
    def within_fields(self) -> set[str]:
        """The members whose whole content is in the fields."""
        return {name for _, name, key in self.sources if not key}

    def fields(self, read: Callable[[str], bytes]) -> dict[str, Any]:
        """Build the sample's fields. `read` returns a member's bytes, given its name."""
        fields: dict[str, Any] = {}
        names = {name for _, name, _ in self.sources}
        values = {name: _decode_member(name, read(name)) for name in names}
        for field, name, key in self.sources:
            value = _look_up(values[name], key) if key else values[name]
            if field == "json" and isinstance(value, dict):
                fields.update(value)
            elif value is not None:
                fields[field] = value
        if isinstance(fields.get("caption"), list):
            fields["caption"] = next(iter(fields["caption"]), "")
        return fields


def trimmed(mapping: Mapping[str, str], names: Sequence[str]) -> dict[str, str]:
    """Return a mapping without the default patterns for rarer formats, if no member name matches one.

    The mapping is part of a dataset's fingerprint, which must not change whenever a new format is supported.
    """
    result = dict(mapping)
    for role, extensions in _COMMON.items():
        common = _patterns(extensions)
        if mapping.get(role) == USUAL[role] and not _matching(USUAL[role].removeprefix(common), names)[0]:
            result[role] = common
    return result


def assignments(texts: Iterable[str]) -> dict[str, str]:
    """Parse the `NAME=SOURCE` values of `--field` into a dict."""
    pairs = [text.partition("=") for text in texts]
    for name, equals, _ in pairs:
        if not equals or not name.strip():
            raise UserError(f"--field {name}: expected NAME=SOURCE, such as caption=text")
    return {name.strip(): source.strip() for name, _, source in pairs}


def natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts `frame2` before `frame10`."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (-1, part)
        for part in re.split(r"(\d+)", name)
    ]


def role_finder(mapping: Mapping[str, str]) -> Callable[[tuple[str, ...]], Roles]:
    """Return a function that applies `mapping` to a sample's member names.

    Most samples have the same names, so its answers are cached.
    """
    return lru_cache(1024)(partial(_find_roles, mapping))


def _find_roles(mapping: Mapping[str, str], names: tuple[str, ...]) -> Roles:
    """Sort member names into roles. A sample with a video has no frames, and a mask is never a frame."""
    masks, _ = _matching(mapping.get("masks", ""), names)
    video, _ = _matching(mapping.get("video", ""), names)
    frames, _ = _matching(mapping.get("frames", ""), [name for name in names if name not in masks])
    sources = []
    # `json` goes first, so that a field with a mapping of its own wins.
    for field in sorted(mapping, key=lambda field: field != "json"):
        members, key = _matching(mapping[field], names)
        if members and field not in MEDIA:
            sources.append((field, members[0], key))
    return Roles(() if video else frames, masks, video[0] if video else None, tuple(sources))


def _matching(patterns: str, names: Iterable[str]) -> tuple[tuple[str, ...], str]:
    """Return the names that the first successful pattern matches, in natural order, and its `:KEY`."""
    for choice in filter(None, patterns.split(";")):
        pattern, _, key = choice.strip().partition(":")
        found = [name for name in names if fnmatchcase(name.lower(), pattern.lower().lstrip("."))]
        if found:
            return tuple(sorted(found, key=natural_order)), key
    return (), ""


def parse_fields(payload: bytes) -> Any:
    """Parse a JSON member."""
    try:
        return pydantic_core.from_json(payload)  # Four times as fast as the standard parser.
    except ValueError:
        return json.loads(payload)  # Also accepts a BOM, and lone surrogates, which web captions can hold.


def _decode_member(name: str, payload: bytes) -> Any:
    """Decode a member as JSON or text, which may be gzipped. Nothing is ever unpickled."""
    extension = name.lower().removesuffix(".gz").rpartition(".")[2]
    try:
        if name.lower().rpartition(".")[2] == "gz":
            inflate = zlib.decompressobj(zlib.MAX_WBITS | 16)
            payload = inflate.decompress(payload, MAX_FIELD_BYTES + 1)
            if not inflate.eof and len(payload) <= MAX_FIELD_BYTES:
                raise ValueError("its gzip stream is cut short")
        if len(payload) > MAX_FIELD_BYTES:
            raise ValueError(f"it is over the {MAX_FIELD_BYTES >> 20} MiB limit for fields")
        if extension == "json":
            return parse_fields(payload)
        text = payload.decode("utf-8-sig").strip()
    except (ValueError, RecursionError, zlib.error) as error:
        raise BadSample(f"the {name} member cannot be read: {error}") from None
    return int(text) if extension in _INTEGER_EXTENSIONS and re.fullmatch(r"-?\d{1,18}", text) else text


def _look_up(value: Any, key: str) -> Any:
    """Return the value at a key, or at a dotted path such as `tags.0`. Return None if there is none."""
    if isinstance(value, dict) and key in value:
        return value[key]
    for part in key.split("."):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(part) if isinstance(value, dict) else None
    return value
