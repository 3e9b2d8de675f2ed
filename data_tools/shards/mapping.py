"""Which members of a sample are its frames, masks and video, and which give its fields.

A mapping goes from a role or a field to member patterns, separated by `;`. The first that matches anything
wins. `PATTERN:KEY` takes one value out of a JSON member, and the members of `json` give all of theirs.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

import pydantic_core

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures, videos
from data_tools.shards.record import FIELDS_MEMBER, group_of

MAX_FIELD_BYTES = 16 << 20
MEDIA = ("frames", "masks", "video")
PACKED = {"frames": "frame*", "masks": "mask*", "video": "video.*", "json": FIELDS_MEMBER}
USUAL = {
    "frames": ";".join(prefix + name for prefix in ("", "*.") for name in pictures.EXTENSIONS),
    "masks": "mask*.png;seg*.png",
    "video": ";".join(prefix + name for prefix in ("", "*.") for name in videos.EXTENSIONS),
    "json": "json;json.gz",
    "caption": "txt;text;caption;txt.gz",
    "label": "cls",
}
_INTEGERS = ("cls", "cls2", "index", "inx")


class Roles(NamedTuple):
    frames: tuple[str, ...]
    masks: tuple[str, ...]
    video: str | None
    # Each field, the member that gives it, and the key inside that member, if any.
    sources: tuple[tuple[str, str, str], ...]

    @property
    def group(self) -> str:
        return group_of(len(self.frames), self.video is not None)

    @property
    def media(self) -> list[str]:
        return [self.video] if self.video else list(self.frames)

    @property
    def within_fields(self) -> set[str]:
        """The members whose whole content is in the fields."""
        return {name for _, name, key in self.sources if not key}

    def fields(self, read: Callable[[str], bytes]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        values = {name: _value(name, read(name)) for name in {name for _, name, _ in self.sources}}
        for field, name, key in self.sources:
            value = _inside(values[name], key) if key else values[name]
            if field == "json" and isinstance(value, dict):
                fields.update(value)
            elif value is not None:
                fields[field] = value
        if isinstance(captions := fields.get("caption"), list):
            fields["caption"] = captions[0] if captions else ""
        return fields


def assignments(texts: Iterable[str]) -> dict[str, str]:
    """The values of `--field`."""
    pairs = [text.partition("=") for text in texts]
    for name, equals, _ in pairs:
        if not equals or not name.strip():
            raise UserError(f"--field {name}: expected NAME=SOURCE, such as caption=text")
    return {name.strip(): source.strip() for name, _, source in pairs}


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts frame2 before frame10."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (-1, part)
        for part in re.split(r"(\d+)", name)
    ]


def role_finder(mapping: Mapping[str, str]) -> Callable[[tuple[str, ...]], Roles]:
    """Takes a sample's member names. Most samples have the same ones, so answers are remembered."""

    def matching(role: str, names: Iterable[str]) -> tuple[tuple[str, ...], str]:
        for choice in filter(None, mapping.get(role, "").split(";")):
            pattern, _, key = choice.strip().partition(":")
            if found := [name for name in names if fnmatchcase(name.lower(), pattern.lower().lstrip("."))]:
                return tuple(sorted(found, key=natural_order)), key
        return (), ""

    @lru_cache(1024)
    def find(names: tuple[str, ...]) -> Roles:
        masks, video = matching("masks", names)[0], matching("video", names)[0]
        frames = () if video else matching("frames", [name for name in names if name not in masks])[0]
        # `json` goes first, so that a field with a mapping of its own wins.
        fields = sorted((field for field in mapping if field not in MEDIA), key=lambda field: field != "json")
        found = ((field, *matching(field, names)) for field in fields)
        sources = tuple((field, members[0], key) for field, members, key in found if members)
        return Roles(frames, masks, video[0] if video else None, sources)

    return find


def parse_fields(payload: bytes) -> Any:
    try:
        return pydantic_core.from_json(payload)  # Four times as fast as the standard parser.
    except ValueError:
        return json.loads(payload)  # Also accepts a BOM, and lone surrogates, which web captions can hold.


def _value(name: str, payload: bytes) -> Any:
    """JSON or text. Nothing else is ever decoded, least of all a pickle."""
    *_, before, extension = ["", *name.lower().split(".")]
    try:
        if extension == "gz":
            inflate = zlib.decompressobj(zlib.MAX_WBITS | 16)
            extension, payload = before, inflate.decompress(payload, MAX_FIELD_BYTES + 1)
            if not inflate.eof and len(payload) <= MAX_FIELD_BYTES:
                raise ValueError("its gzip stream is cut short")
        if len(payload) > MAX_FIELD_BYTES:
            raise ValueError(f"it is over the {MAX_FIELD_BYTES >> 20} MiB limit for fields")
        if extension == "json":
            return parse_fields(payload)
        text = payload.decode("utf-8-sig").strip()
    except (ValueError, RecursionError, zlib.error) as error:
        raise BadSample(f"the {name} member cannot be read: {error}") from None
    return int(text) if extension in _INTEGERS and re.fullmatch(r"-?\d{1,18}", text) else text


def _inside(value: Any, key: str) -> Any:
    if isinstance(value, dict) and key in value:
        return value[key]
    for part in key.split("."):
        if isinstance(value, list):
            value = {str(at): item for at, item in enumerate(value)}
        value = value.get(part) if isinstance(value, dict) else None
    return value
