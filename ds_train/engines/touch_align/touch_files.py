"""Turn a user's pictures and videos of touches into batches, without packing them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch

from data_tools.errors import UserError
from data_tools.media import videos
from data_tools.media.video_files import VideoReader
from data_tools.packing.media_files import has_extension, is_hidden
from data_tools.shards.mapping import natural_order
from ds_train.data.transforms import stretch
from ds_train.engines.touch_align import data
from ds_train.engines.touch_align.networks.towers import SEEN_FRAMES
from ds_train.engines.touch_align.sensor_table import UNIVERSAL_ROW
from ds_train.task import Batch
from ds_train.toolkit.image_files import read_image

_BATCH = 32


def file_groups(path: Path) -> list[list[Path]]:
    """Find a file, or those in a folder and below it, and group them: a batch of pictures, or one video."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    files = [path]
    if path.is_dir():
        files = [
            file
            for file in sorted(path.rglob("*"), key=lambda file: natural_order(str(file)))
            if has_extension(file.name) and file.is_file()
            if not any(map(is_hidden, file.relative_to(path).parts))
        ]
    if not files:
        raise UserError(f"{path}: has no pictures or videos")
    stills = [file for file in files if not is_video(file)]
    batches = [stills[start : start + _BATCH] for start in range(0, len(stills), _BATCH)]
    return batches + [[file] for file in files if is_video(file)]


def is_video(file: Path) -> bool:
    """Tell a video from a picture by its name."""
    return has_extension(file.name, videos.EXTENSIONS)


def load_batches(group: Sequence[Path], size: int) -> Iterator[Batch]:
    """Decode one of `file_groups` into batches of touches, as squares of this size, with an `id` each."""
    if is_video(group[0]):
        examples = _clips(group[0], size)
    else:
        examples = (_example(str(file), [read_image(file)], size) for file in group)
    while batch := list(islice(examples, _BATCH)):
        yield data.stack_touches(batch)


def _clips(file: Path, size: int) -> Iterator[data.Example]:
    """Cut a video into clips, each named by its first frame. A short last one repeats its last frame."""
    with closing(VideoReader(file)) as video:
        frames = video.frames()
        for start in count(0, SEEN_FRAMES):
            clip = list(islice(frames, SEEN_FRAMES))
            if not clip:
                break
            yield _example(f"{file}#{start}", clip + clip[-1:] * (SEEN_FRAMES - len(clip)), size)
    if not start:
        raise UserError(f"{file}: the video has no frames")


def _example(name: str, frames: Iterable[np.ndarray], size: int) -> data.Example:
    squares = torch.stack([stretch(pixels, size) for pixels in frames])
    return data.Example([data.Touch(squares, UNIVERSAL_ROW, None)], {"id": name})
