"""Read A2D-Sentences: videos with sentences about their actors, and masks for a few frames of each."""

import math
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from PIL import Image

from data_tools.errors import BadSample, at_place, placed
from data_tools.media import pictures, rle
from data_tools.media.videos import Video
from data_tools.packing import media_files
from data_tools.shards.record import BAD_ROW, Entry, Record, Skip, Source, stored_size
from data_tools.sources.referring import windows
from data_tools.sources.referring.sentence_lists import read_by_video
from data_tools.util.lists import MAX_IDS_BYTES, read_list

_VIDEO_COLUMNS = ("video", "label", "start", "end", "height", "width", "frames", "annotated", "usage")
_SPLITS = {"0": "train", "1": "test"}
# A frame that is stored as a JPEG takes about this much.
_FRAME_BYTES = 50_000


class Split(StrEnum):
    """A2D's own splits."""

    TRAIN = "train"
    TEST = "test"


class _Ticket(NamedTuple):
    """What a worker needs to load one video."""

    name: str
    video: str
    # Each labelled frame, from 0, and its masks' file.
    masks: list[tuple[int, str]]
    # Each instance and sentence.
    sentences: list[tuple[int, str]]
    window: int
    stamps: list[tuple[int, int]]


def source(
    root: Annotated[Path, typer.Argument(help="The folder that holds Release/ and text_annotations/.")],
    split: Annotated[
        Split | None, typer.Option(help="Pack only this.", show_default="OUT/train and OUT/test")
    ] = None,
    window: windows.Length = 8,
) -> Source[_Ticket]:
    """A2D-Sentences. Only the frames around the labelled ones are stored."""
    return Source(
        lambda _: _entries(root, split, window),
        _load,
        splits=() if split else list(_SPLITS.values()),
        identify=_identify,
    )


def _entries(root: Path, only: Split | None, window: int) -> Iterator[Entry[_Ticket] | Skip]:
    """List each video that has sentences, in both splits or in `only`."""
    texts = root / "text_annotations"
    videos = yield from read_by_video(root / "Release" / "videoset.csv", _VIDEO_COLUMNS)
    described = yield from read_by_video(texts / "a2d_annotation.txt", ("video", "instance", "sentence"))
    exclusions = texts / "a2d_missed_videos.txt"
    missed = {name for _, name in read_list(exclusions, MAX_IDS_BYTES)} if exclusions.is_file() else ()
    splits = {name: _SPLITS.get(rows[0][1]["usage"]) for name, rows in videos.items()}
    for name, rows in described.items():
        place = rows[0][0]
        split = splits.get(name)
        if name in missed:
            yield Skip(f"listed in {exclusions.name}", place)
        elif split is None:
            yield Skip(BAD_ROW, f"{place}: videoset.csv does not give {name[:60]!r} a split of 0 or 1")
        elif only in (None, split):
            try:
                yield from _video_entry(root, name, rows, "" if only else split, window)
            except BadSample as error:
                yield Skip(BAD_ROW, at_place(place, error))


def _video_entry(
    root: Path, name: str, rows: list[tuple[str, dict[str, str]]], split: str, window: int
) -> Iterator[Entry[_Ticket] | Skip]:
    """List one video, given its sentences' rows. Its masks' files are named by frame number, from 1."""
    sentences = []
    for place, row in rows:
        if row["instance"].isdecimal() and len(row["instance"]) < 10:
            sentences.append((int(row["instance"]), row["sentence"]))
        else:
            cause = "a copy" if row["instance"].endswith("(copy)") else BAD_ROW
            yield Skip(cause, f"{place}: the instance {row['instance'][:40]!r} is not a number")
    folder = root / "text_annotations" / "a2d_annotation_with_instances" / name
    masks = sorted(
        (int(file.stem) - 1, str(file)) for file in folder.glob("*.[hH]5") if file.stem.isdecimal()
    )
    if not masks:
        raise BadSample(f"{folder}: holds no masks, such as 00030.h5")
    paths = [f"{root}/Release/clips320H/{name}.mp4", *(path for _, path in masks)]
    found = [media_files.find(path)[0] for path in paths]
    if sentences:
        ticket = _Ticket(name, found[0][0], masks, sentences, window, [stamp for _, stamp in found])
        size = stored_size([_FRAME_BYTES] * window * len(masks))
        yield Entry(name, rows[0][0], ticket, size, {"id": name}, split)


def _identify(ticket: _Ticket) -> list[bytes]:
    return [media_files.fingerprint(ticket.video, ticket.stamps[0])]


def _load(ticket: _Ticket) -> Record:
    """Build a video's record, with an annotation for each sentence and labelled frame."""
    with placed(ticket.video):
        video = Video(media_files.read(ticket.video))
    annotations: list[dict[str, Any]] = []
    for frame, path in ticket.masks:
        with placed(path):
            if not 0 <= frame < len(video):
                raise BadSample(f"the video's frames are numbered from 1 to {len(video)}")
            masks = _masks(path, video.size)
        annotations += [
            {
                "caption": text,
                "instance": instance,
                "frame": frame,
                "instances": [{"segmentation": rle.encode(masks[instance])}],
            }
            for instance, text in ticket.sentences
            if instance in masks
        ]
    if not annotations:
        raise BadSample("no mask shows an instance that a sentence names")
    stored, samples = windows.around_key_frames(annotations, len(video), ticket.window)
    with placed(ticket.video):
        frames = [pictures.encode(Image.fromarray(pixels), "jpg") for pixels in video.frames(stored)]
    return Record({"id": ticket.name}, frames, annotations, windows=samples)


def _masks(path: str, size: pictures.Size) -> dict[int, np.ndarray]:
    """Read one frame's HDF5 file, and return each instance's boolean [height, width] mask."""
    import h5py  # Only when it is needed, so that ds-shard starts at once.

    def array(file: Any, name: str) -> np.ndarray:
        """Read a numeric array, refusing links and external or virtual storage, which open other files."""
        found = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
        if (
            not isinstance(found, h5py.Dataset)
            or found.external
            or found.is_virtual
            or found.dtype.kind not in "buif"
        ):
            raise BadSample(f"has no numbers of its own named {name!r}")
        if math.prod(found.shape) > pictures.MAX_PIXELS:
            raise BadSample(f"{name!r} is over the limit of {pictures.MAX_PIXELS:,} values")
        return np.asarray(found)

    try:
        with h5py.File(path, "r", locking=False) as file:
            instances = array(file, "instance").astype(int).ravel().tolist()
            masks = array(file, "reMask")
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise BadSample(f"not a readable HDF5 file: {error}") from None
    masks = masks[None] if masks.ndim == 2 else masks
    wanted = (len(instances), *size)
    if masks.shape != wanted:
        raise BadSample(f"'reMask' is {masks.shape}, but the instances, width and height are {wanted}")
    return {instance: mask.T != 0 for instance, mask in zip(instances, masks, strict=True)}
