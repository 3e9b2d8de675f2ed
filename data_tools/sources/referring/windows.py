"""Which frames of a stored video make up each sample."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer

from data_tools.shards.record import KEYFRAMES, VIDEOS, Record, Window

Length = Annotated[int, typer.Option(min=1, max=256, help="Frames in a training window.")]


def with_clips(record: Record, objects: Sequence[Collection[int]], length: int) -> Record:
    """Each sentence gets the whole video, and every window that shows its object.

    `objects` has those of each frame, or is empty without masks. The last window ends with the video.
    """
    count, sentences = len(record.frames), list(enumerate(record.annotations))
    starts = [max(0, min(start, count - length)) for start in range(0, len(objects), length)]
    clips = [
        Window(at, frames, group="clips")
        for frames in (range(start, min(start + length, count)) for start in starts)
        for at, sentence in sentences
        if any(sentence["object"] in objects[frame] for frame in frames)
    ]
    return replace(record, windows=[*clips, *(Window(at, range(count), group=VIDEOS) for at, _ in sentences)])


def around_key_frames(
    annotations: Sequence[dict[str, Any]], count: int, length: int
) -> tuple[list[int], list[Window]]:
    """The frames to store, of a video's `count`, and a window of them around each annotation's `frame`.

    Each annotation gets a `key_frame`: the place of its own frame in its window.
    """
    starts = [annotation["frame"] - length // 2 for annotation in annotations]
    spans = [range(max(start, 0), min(start + length, count)) for start in starts]
    stored = {frame: at for at, frame in enumerate(sorted(set().union(*spans)))}
    for annotation, span in zip(annotations, spans, strict=True):
        annotation["key_frame"] = span.index(annotation["frame"])
    windows = [
        Window(at, [stored[frame] for frame in span], group=KEYFRAMES) for at, span in enumerate(spans)
    ]
    return list(stored), windows
