"""Segment a video file or a folder of frames, one chunk at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import UserError, placed
from data_tools.media import pictures
from data_tools.media.video_files import VideoReader, VideoWriter
from data_tools.packing import media_files
from data_tools.util import progress
from ds_train.engines.video_seg.config import Inputs
from ds_train.engines.video_seg.data import resized_frames
from ds_train.engines.video_seg.pictures import mask_png, tinted
from ds_train.engines.video_seg.segmenter import CHUNK, Segmenter, likeliest

_RATE_OF_FRAMES = Fraction(24)


def segment_clip(
    segmenter: Segmenter, inputs: Inputs, path: Path, sentences: Sequence[str], folder: Path
) -> list[dict[str, Any]]:
    """Writes `masks/<sentence>/<frame>.png` and `overlay.mp4`. Returns a row for each sentence."""
    places = [Path("masks", str(number)) for number in range(1, len(sentences) + 1)]
    for place in places:
        (folder / place).mkdir(parents=True)
    done, found = 0, np.zeros(len(sentences), int)
    with ExitStack() as stack:
        frames, rate = _open(path, stack)
        overlay = stack.enter_context(closing(VideoWriter(folder / "overlay.mp4", rate)))
        stack.enter_context(progress.progress("Segmenting"))
        while chunk := list(islice(frames, segmenter.settings.chunk or CHUNK)):
            resized, shape = resized_frames(chunk, inputs)
            for logits in segmenter.logits(resized, sentences, shape):
                masks = (logits > 0).cpu().numpy()
                for place, mask in zip(places, masks, strict=True):
                    (folder / place / f"{done:05d}.png").write_bytes(mask_png(mask))
                overlay.add(tinted(chunk.pop(0), likeliest(logits)))
                done, found = done + 1, found + masks.any(axis=(1, 2))
                progress.advance()
    if not done:
        raise UserError(f"{path}: the video has no frames")
    return [
        {"text": sentence, "masks": str(place), "frames": done, "frames_with_object": count}
        for sentence, place, count in zip(sentences, places, found.tolist(), strict=True)
    ]


def _open(path: Path, stack: ExitStack) -> tuple[Iterator[np.ndarray], Fraction]:
    """The frames, and how many are shown each second."""
    if path.is_dir() or media_files.has_extension(path.name, pictures.EXTENSIONS):
        return _pictures([file for file, _ in media_files.find(str(path))]), _RATE_OF_FRAMES
    video = stack.enter_context(closing(VideoReader(path)))
    return video.frames(), video.rate or _RATE_OF_FRAMES


def _pictures(files: Sequence[str]) -> Iterator[np.ndarray]:
    first = None
    for file in files:
        with placed(file):
            pixels = pictures.decode(media_files.read(file))
        if pixels.shape != (first := first or pixels.shape):
            raise UserError(
                f"{file}: is {pixels.shape[1]}×{pixels.shape[0]}, but {files[0]} is {first[1]}×{first[0]}"
            )
        yield pixels
