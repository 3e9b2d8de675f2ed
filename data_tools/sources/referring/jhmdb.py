"""Read JHMDB-Sentences: folders of frames, each with a sentence about its actor and the actor's masks."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from data_tools.errors import BadSample, at_place, placed
from data_tools.media import pictures, rle
from data_tools.media.videos import evenly_spaced
from data_tools.packing import media_files
from data_tools.shards.record import BAD_ROW, Entry, Record, Skip, Source, stored_size
from data_tools.sources.referring import windows
from data_tools.sources.referring.sentence_lists import read_by_video

_KEY_FRAMES = 3
_MASKS = "part_mask"


class _Ticket(NamedTuple):
    """What a worker needs to load one video."""

    fields: dict[str, Any]
    frames: list[str]
    masks: str
    sentences: list[str]
    window: int
    stamps: list[tuple[int, int]]


def source(
    root: Annotated[
        Path, typer.Argument(help="The folder that holds jhmdb_annotation.txt and Rename_Images/.")
    ],
    window: windows.Length = 8,
) -> Source[_Ticket]:
    """JHMDB-Sentences, for testing: three evenly spaced frames of each video, and those around them."""
    return Source(lambda _: _entries(root, window), _load)


def _entries(root: Path, window: int) -> Iterator[Entry[_Ticket] | Skip]:
    """List each video that has a sentence."""
    described = yield from read_by_video(root / "jhmdb_annotation.txt", ("video", "sentence"))
    folders = {folder.name: folder for folder in sorted(root.glob("Rename_Images/*/*"))}
    for name, rows in described.items():
        place = rows[0][0]
        try:
            if name not in folders:
                raise BadSample(f"no action in {root / 'Rename_Images'} has a video {name[:100]!r}")
            fields = {"id": name, "action": folders[name].parent.name}
            frames = media_files.find(str(folders[name]))
            mask_path = f"{root}/puppet_mask/{fields['action']}/{name}/puppet_mask.mat"
            masks, stamp = media_files.find(mask_path)[0]
        except BadSample as error:
            yield Skip(BAD_ROW, at_place(place, error))
            continue
        paths, stamps = map(list, zip(*frames, strict=True))
        ticket = _Ticket(fields, paths, masks, [row["sentence"] for _, row in rows], window, [*stamps, stamp])
        yield Entry(
            name, place, ticket, stored_size(size for size, _ in stamps[: _KEY_FRAMES * window]), fields
        )


def _load(ticket: _Ticket) -> Record:
    """Build a video's record, with an annotation for each sentence and key frame."""
    with placed(ticket.masks):
        masks = _masks(ticket.masks)
    # Some videos have a few more frames than masks.
    annotations = [
        {"caption": text, "frame": frame, "instances": [{"segmentation": rle.encode(masks[frame])}]}
        for frame in evenly_spaced(min(len(masks), len(ticket.frames)), _KEY_FRAMES)
        for text in ticket.sentences
    ]
    stored, samples = windows.around_key_frames(annotations, len(ticket.frames), ticket.window)
    frames = [(ticket.frames[frame], media_files.read(ticket.frames[frame])) for frame in stored]
    record = Record(ticket.fields, [], annotations, windows=samples)
    media_files.with_media(record, frames, masks=[], drawn_on=None)
    size = (masks.shape[2], masks.shape[1])
    if {pictures.header(payload).size for _, payload in frames} != {size}:
        raise BadSample(f"{ticket.masks}: its masks are {size[0]}×{size[1]}, and not all frames are")
    return record


def _masks(path: str) -> np.ndarray:
    """Read a video's MAT file as boolean masks, [frames, height, width]."""
    from scipy.io import matlab  # Only when it is needed, so that ds-shard starts at once.

    try:
        shape, dtype = {name: facts for name, *facts in matlab.whosmat(path)}.get(_MASKS, ((), ""))
        if len(shape) not in (2, 3) or not dtype.startswith(("uint", "int", "double", "single", "logical")):
            raise BadSample(f"has no {_MASKS!r} of height × width × time")
        if not 0 < math.prod(shape) <= pictures.MAX_PIXELS:
            raise BadSample(f"{_MASKS!r} is empty, or over the limit of {pictures.MAX_PIXELS:,} values")
        return np.atleast_3d(matlab.loadmat(path, variable_names=[_MASKS])[_MASKS] != 0).transpose(2, 0, 1)
    except (
        matlab.MatReadError,
        OSError,
        ValueError,
        TypeError,
        IndexError,
        NotImplementedError,
        zlib.error,
    ) as error:
        raise BadSample(f"not a readable MAT file: {error}") from None
