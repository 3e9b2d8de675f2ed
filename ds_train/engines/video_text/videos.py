"""Run a function on the tokens of every video of a dataset, or of plain video and picture files."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from data_tools.errors import UserError, placed
from data_tools.media import pictures, videos
from data_tools.packing import media_files
from data_tools.util.files import read_limited
from ds_train.engines.video_text import data
from ds_train.engines.video_text.config import FRAMES_ONLY, Inputs
from ds_train.engines.video_text.model import VideoText
from ds_train.task import Batch, Context, Evaluation, Team

# Takes the tokens of some videos, [videos, tokens, width], and returns a result for each.
Reader = Callable[[Tensor], Sequence[Any]]

_MAX_FILE_BYTES = 1 << 30


def read_dataset(model: VideoText, evaluation: Evaluation, read: Reader) -> dict[int, Any]:
    """Encode each of a dataset's videos once, and return its result under the video's first row."""

    def read_batch(batch: Batch) -> Sequence[Any]:
        return read(model.encode_video(batch))

    parts = evaluation.map(read_batch, evaluation.dataset.record_rows(), Context(False, FRAMES_ONLY))
    if not parts:
        raise UserError(f"{evaluation.dataset.path}: none of its videos can be used")
    return {row: result for rows, results in parts for row, result in zip(rows, results, strict=True)}


def read_files(
    model: VideoText, files: Sequence[Path], inputs: Inputs, team: Team, read: Reader
) -> list[Any]:
    """Encode each file as evaluation would its sample, and return the results in order."""
    device = next(model.parameters()).device

    def read_file(path: Path) -> Any:
        with placed(path):
            clips = data.load_clips(MediaFile(path), inputs, np.random.default_rng(0), training=False)
        batch = data.stack_frames([data.Example(clips, {})])
        return read(model.encode_video(batch | {"frames": batch["frames"].to(device)}))[0]

    return team.collect("Reading videos", read_file, files, list)


def find_files(paths: Iterable[Path]) -> list[Path]:
    """List these files, and in place of a folder the videos and pictures in it and below it."""
    files = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
        found = (
            [file for file in sorted(path.rglob("*")) if _is_media(file, path)] if path.is_dir() else [path]
        )
        if not found:
            raise UserError(f"{path}: has no videos or pictures; a packed dataset goes in data=...")
        files += found
    return files


def _is_media(file: Path, folder: Path) -> bool:
    is_hidden = any(map(media_files.is_hidden, file.relative_to(folder).parts))
    return media_files.has_extension(file.name) and file.is_file() and not is_hidden


class MediaFile:
    """A video or picture file, with what `data.load_clips` needs of a sample."""

    def __init__(self, path: Path) -> None:
        self._payload = read_limited(path, _MAX_FILE_BYTES)
        is_video = videos.extension_of(self._payload) or media_files.has_extension(
            path.name, videos.EXTENSIONS
        )
        self._video = videos.Video(self._payload) if is_video else None
        self.group = "clips" if self._video else "stills"
        self.frame_count = len(self._video) if self._video else 1

    def pictures(self, positions: Sequence[int], short_side: int | None = None) -> list[np.ndarray]:
        """Decode some frames, each as uint8 [height, width, 3]."""
        return self._video.frames(positions) if self._video else [pictures.decode(self._payload, short_side)]
