"""List and load records whose frames, video and masks are ordinary files.

A layout calls `entry` for each record, and gives `load` and `identify` to its `Source`.
"""

import os
import stat
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from data_tools.errors import BadSample, at_place, placed
from data_tools.media import animations, labels, mask_frames, pictures, videos
from data_tools.media.labels import DrawnOn
from data_tools.packing.spool import Spooled
from data_tools.shards.mapping import natural_order
from data_tools.shards.record import BAD_ROW, MAX_MEMBER_BYTES, Entry, Record, Skip, stored_size

_STRETCH_BYTES = 4 << 20
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
# Pictures that nothing here decodes. Leaving one out needs `--skip-bad`, as it was surely meant.
UNREADABLE = ("heic", "heif", "jxl", "exr", "hdr", "dcm", "dng", "cr2", "cr3", "nef", "arw", "raf", "orf")

# A path, or a file that was embedded in its source or downloaded.
File = str | Spooled


class Files(NamedTuple):
    """The ticket of such a record: all that `load` needs to build it in a worker process.

    Paths are strings, as making a `Path` takes longer than reading a small image.
    """

    fields: dict[str, Any]
    # One video, or pictures in time order.
    media: list[File]
    masks: list[File]
    annotations: list[dict[str, Any]]
    samples: Sequence[int]
    drawn_on: DrawnOn | None
    # Each file's size and modification time, so that a changed file makes a different ticket.
    stamps: list[tuple[int, int]]
    # Files to keep as they are, by their members' names.
    extras: Mapping[str, File] = {}
    may_be_animated: bool = False


def is_hidden(name: str) -> bool:
    """Tell whether a file or folder is hidden, or was left by an operating system."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def has_extension(name: str, extensions: Sequence[str] = pictures.EXTENSIONS + videos.EXTENSIONS) -> bool:
    """Tell whether a name ends in one of `extensions` (by default any image's or video's), in any case."""
    return name.rpartition(".")[2].lower() in extensions


def entry(
    name: str,
    place: str,
    fields: dict[str, Any],
    media: Sequence[File],
    *,
    masks: Sequence[File] = (),
    extras: Mapping[str, File] | None = None,
    may_be_animated: bool = False,
    annotations: Sequence[dict[str, Any]] = (),
    samples: Sequence[int] = (),
    drawn_on: DrawnOn | None = None,
    split: str = "",
) -> Entry[Files] | Skip:
    """List one record, or return a bad row if one of its files is missing.

    Args:
        name: The record's id, which must be unique in its split.
        place: Where the source lists the record, such as a file and row, for messages.
        fields: The fields that all its samples share.
        media: One video, or images in time order. A path may also be a folder of frames.
        masks: The masks of all frames, or of some, which their names then tell.
        extras: Other files to store, by the names that their members get.
        may_be_animated: Whether an animated picture is a clip, and not its first frame.
        annotations: The fields of each caption or sentence.
        samples: The numbers of the annotations that become samples.
        drawn_on: How images with an EXIF rotation were labelled.
        split: The record's split, if the source has its own.
    """
    try:
        found_media = [file for path in media for file in _located(path)]
        found_masks = [file for path in masks for file in _located(path)]
        found_extras = {member: _located(path)[0] for member, path in (extras or {}).items()}
    except BadSample as error:
        return Skip(BAD_ROW, at_place(place, error))
    stamps = [stamp for _, stamp in (*found_media, *found_masks, *found_extras.values())]
    ticket = Files(
        fields,
        media=[path for path, _ in found_media],
        masks=[path for path, _ in found_masks],
        annotations=list(annotations),
        samples=list(samples),
        drawn_on=drawn_on,
        stamps=stamps,
        extras={member: path for member, (path, _) in found_extras.items()},
        may_be_animated=may_be_animated,
    )
    first_sample = {**fields, **annotations[0]} if annotations else fields
    size = stored_size((size for size, _ in stamps), fields, annotations)
    paths = [path for path in ticket.media if isinstance(path, str)]
    return Entry(name, place, ticket, size, first_sample, split, annotations[1:], paths)


def _located(file: File) -> Sequence[tuple[File, tuple[int, int]]]:
    """Find a path as `find` does. A spooled file needs no modification time, as it has a digest."""
    return [(file, (file.size, 0))] if isinstance(file, Spooled) else find(file)


def find(path: str) -> list[tuple[str, tuple[int, int]]]:
    """Find a file, or a folder's images in natural order.

    Returns:
        Each file's path as the disk spells it, with its size and modification time.

    Raises:
        BadSample: If the path is missing, too large, not a regular file, or a folder without images.
    """
    for spelling in _spellings(path):
        try:
            status = os.stat(spelling)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            continue
        if stat.S_ISDIR(status.st_mode):
            names = image_names(spelling)
            if not names:
                raise BadSample(f"{path}: this folder holds no pictures")
            return [file for name in names for file in find(os.path.join(spelling, name))]
        if not stat.S_ISREG(status.st_mode):
            raise BadSample(f"{path}: not a regular file")
        if status.st_size > MAX_MEMBER_BYTES:
            raise BadSample(f"{path}: over the {MAX_MEMBER_BYTES >> 30} GiB limit for a file")
        return [(spelling, (status.st_size, status.st_mtime_ns))]
    raise BadSample(f"{path[:300]}: {'URLs are not downloaded' if '://' in path else cause}")


def image_names(folder: str | os.PathLike[str]) -> list[str]:
    """List the images in a folder in natural order, so that `2.jpg` comes before `10.jpg`."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return frame_names(names)


def frame_names(names: Sequence[str]) -> list[str]:
    """Keep the names of images, in natural order. Unreadable ones stay, so that they are reported."""
    extensions = pictures.EXTENSIONS + UNREADABLE
    images = (name for name in names if has_extension(name, extensions) and not is_hidden(name))
    return sorted(images, key=natural_order)


def path_list(cell: Any) -> list[str]:
    """Read a table's cell that holds one path, or a list of paths."""
    paths = cell if isinstance(cell, list) else [cell]
    if not all(isinstance(path, str) and path.strip() for path in paths):
        raise BadSample(f"expected a path or a list of paths, not {str(cell)[:60]}")
    return [path.strip() for path in paths]


def _spellings(path: str) -> Iterator[str]:
    """Yield a path, then the spellings that Windows or macOS would take for the same file.

    Lists made there have backslashes, either Unicode form of an accent, and extensions in either case.
    """
    yield path
    for form in ("NFC", "NFD"):
        stem, extension = os.path.splitext(unicodedata.normalize(form, path.replace("\\", "/")))
        yield from (stem + ending for ending in (extension, extension.lower(), extension.upper()))


def load(files: Files) -> Record:
    """Read a ticket's files, and return its record."""
    extras = {member: read(path) for member, path in files.extras.items()}
    return with_media(
        Record(files.fields, [], files.annotations, files.samples, extras=extras),
        media=[(str(path), read(path)) for path in files.media],
        masks=[(str(path), read(path)) for path in files.masks],
        drawn_on=files.drawn_on,
        may_be_animated=files.may_be_animated,
    )


def identify(files: Files) -> Iterator[bytes]:
    """Yield a fingerprint of each image or video, so that a split can keep copies together."""
    return map(fingerprint, files.media, files.stamps)


@lru_cache(4096)
def fingerprint(path: File, stamp: tuple[int, int]) -> bytes:
    """Hash a file's content, given its size and modification time. A large file is read in three places."""
    if isinstance(path, Spooled):
        return path.digest
    size = stamp[0]
    digest = xxhash.xxh3_128(b"%d" % size)
    with open(path, "rb", buffering=0) as file:
        if size <= 3 * _STRETCH_BYTES:
            digest.update(file.readall())
        else:
            for start in (0, size // 2, size - _STRETCH_BYTES):
                digest.update(os.pread(file.fileno(), _STRETCH_BYTES, start))
    return digest.digest()


def read(path: File) -> bytes:
    """Read a whole file. A missing or forbidden one is a `BadSample`."""
    if isinstance(path, Spooled):
        return path.read()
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
    *,
    may_be_animated: bool = False,
) -> Record:
    """Check the files, and add them to the record as its video or frames, and its masks.

    Args:
        record: The record, which is changed in place and returned.
        media: The name and bytes of one video, or of each frame.
        masks: The name and bytes of each mask.
        drawn_on: How frames with an EXIF rotation were labelled.
        may_be_animated: Whether an animated picture is a clip, and not its first frame.
    """
    if len(media) == 1 and _is_video(*media[0], may_be_animated=may_be_animated):
        name, payload = media[0]
        with placed(name):
            video = videos.Video(payload)
            record.video = (video.extension, payload)
            headers = [pictures.Header("", video.frames([0])[0].shape[1::-1])] * len(video) if masks else []
    else:
        for name, payload in media:
            with placed(name):
                record.frames.append(pictures.checked(payload))
        headers = [pictures.header(payload) for _, payload in media] if masks else []
    if masks:
        _add_masks(record, [name for name, _ in media], headers, masks, drawn_on)
    return record


def _is_video(name: str, payload: bytes, *, may_be_animated: bool) -> bool:
    """Tell whether a record's only file is a video. One that is merely named so is, and is then refused."""
    if videos.container_of(payload) or (may_be_animated and animations.extension_of(payload)):
        return True
    return has_extension(name, videos.EXTENSIONS)


def _add_masks(
    record: Record,
    names: Sequence[str],
    headers: Sequence[pictures.Header],
    masks: Sequence[tuple[str, bytes]],
    drawn_on: DrawnOn | None,
) -> None:
    """Add masks in the order of their frames, which have these headers. If some have none, note which do."""
    mask_names = [name for name, _ in masks]
    if mask_frames.FIELD in record.fields:
        positions = mask_frames.labelled_frames(record.fields, len(headers), len(masks))
    elif record.video:
        positions = mask_frames.matched_to_video(len(headers), mask_names)
    else:
        positions = mask_frames.matched_to_files(names, mask_names)
    for position, (name, payload) in sorted(zip(positions, masks, strict=True)):
        with placed(name):
            record.masks.append(labels.aligned_mask(payload, headers[position], drawn_on))
    if len(masks) < len(headers):
        record.fields = {**record.fields, mask_frames.FIELD: sorted(positions)}
