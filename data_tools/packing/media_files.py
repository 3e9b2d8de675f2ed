"""Records whose frames, video and masks are ordinary files."""

import os
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from data_tools.errors import BadSample, at_place, placed
from data_tools.media import labels, pictures, videos
from data_tools.media.labels import DrawnOn
from data_tools.shards.mapping import natural_order
from data_tools.shards.record import BAD_ROW, MAX_MEMBER_BYTES, Entry, Record, Skip, stored_size

_STRETCH_BYTES = 4 << 20
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


class Files(NamedTuple):
    """Paths are plain text, as making a Path takes longer than reading a small picture."""

    fields: dict[str, Any]
    # One video, or pictures in time order.
    media: list[str]
    masks: list[str]
    annotations: list[dict[str, Any]]
    samples: Sequence[int]
    drawn_on: DrawnOn | None
    # Sizes and times, so that a changed file makes a different ticket.
    stamps: list[tuple[int, int]]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def has_extension(name: str, extensions: Sequence[str] = pictures.EXTENSIONS + videos.EXTENSIONS) -> bool:
    return name.rpartition(".")[2].lower() in extensions


def entry(
    name: str,
    place: str,
    fields: dict[str, Any],
    media: Sequence[str],
    *,
    masks: Sequence[str] = (),
    annotations: Sequence[dict[str, Any]] = (),
    samples: Sequence[int] = (),
    drawn_on: DrawnOn | None = None,
    split: str = "",
) -> Entry[Files] | Skip:
    """A path may be a folder of frames. A missing file makes a bad row before anything is packed."""
    try:
        frames, outlines = ([file for path in paths for file in find(path)] for paths in (media, masks))
    except BadSample as error:
        return Skip(BAD_ROW, at_place(place, error))
    stamps = [stamp for _, stamp in frames + outlines]
    paths = [[path for path, _ in found] for found in (frames, outlines)]
    ticket = Files(fields, paths[0], paths[1], list(annotations), list(samples), drawn_on, stamps)
    first = {**fields, **annotations[0]} if annotations else fields
    size = stored_size((size for size, _ in stamps), fields, annotations)
    return Entry(name, place, ticket, size, first, split, annotations[1:], ticket.media)


def find(path: str) -> list[tuple[str, tuple[int, int]]]:
    """The file, or a folder's pictures in order, each with its size and time."""
    for spelling in _spellings(path):
        try:
            status = os.stat(spelling)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            continue
        if stat.S_ISDIR(status.st_mode):
            names = [name for name in os.listdir(spelling) if has_extension(name, pictures.EXTENSIONS)]
            ordered = sorted((name for name in names if not is_hidden(name)), key=natural_order)
            if not ordered:
                raise BadSample(f"{path}: this folder holds no pictures")
            return [file for name in ordered for file in find(os.path.join(spelling, name))]
        if not stat.S_ISREG(status.st_mode):
            raise BadSample(f"{path}: not a regular file")
        if status.st_size > MAX_MEMBER_BYTES:
            raise BadSample(f"{path}: over the {MAX_MEMBER_BYTES >> 30} GiB limit for a file")
        return [(spelling, (status.st_size, status.st_mtime_ns))]
    raise BadSample(f"{path[:300]}: {'URLs are not downloaded' if '://' in path else cause}")


def _spellings(path: str) -> Iterator[str]:
    """A list made on Windows or macOS can name a file in ways that only they forgive."""
    yield path
    for form in ("NFC", "NFD"):
        stem, extension = os.path.splitext(unicodedata.normalize(form, path.replace("\\", "/")))
        yield from (stem + ending for ending in (extension, extension.lower(), extension.upper()))


def load(files: Files) -> Record:
    media, masks = ([(path, read(path)) for path in paths] for paths in (files.media, files.masks))
    record = Record(files.fields, [], files.annotations, files.samples)
    return with_media(record, media, masks, files.drawn_on)


def identify(files: Files) -> Iterator[bytes]:
    return map(fingerprint, files.media, files.stamps)


@lru_cache(4096)
def fingerprint(path: str, stamp: tuple[int, int]) -> bytes:
    """Equal for copies of a file with this size and time. Of a large one, only three stretches are read."""
    size = stamp[0]
    digest = xxhash.xxh3_128(b"%d" % size)
    with open(path, "rb", buffering=0) as file:
        if size <= 3 * _STRETCH_BYTES:
            digest.update(file.readall())
        else:
            for start in (0, size // 2, size - _STRETCH_BYTES):
                digest.update(os.pread(file.fileno(), _STRETCH_BYTES, start))
    return digest.digest()


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, PermissionError) as error:
        raise BadSample(f"{path}: {error.strerror}") from None


def with_media(
    record: Record,
    media: Sequence[tuple[str, bytes]],
    masks: Sequence[tuple[str, bytes]],
    drawn_on: DrawnOn | None,
) -> Record:
    """Check each named file, and give the record its frames or video, and its masks, aligned with them."""
    name, payload = media[-1] if media else ("", b"")
    if len(media) == 1 and (videos.extension_of(payload) or has_extension(name, videos.EXTENSIONS)):
        with placed(name):
            video = videos.Video(payload)
            record.video, count = (video.extension, payload), len(video)
            headers = [pictures.Header("", video.frames([0])[0].shape[1::-1])] * count if masks else []
    else:
        for name, payload in media:
            with placed(name):
                record.frames.append(pictures.checked(payload))
        count, headers = len(media), [pictures.header(payload) for _, payload in media if masks]
    if masks and len(masks) != count:
        raise BadSample(f"{name}: there are {count} frames but {len(masks)} masks")
    for (name, payload), header in zip(masks, headers, strict=True):
        with placed(name):
            record.masks.append(labels.aligned_mask(payload, header, drawn_on))
    return record
