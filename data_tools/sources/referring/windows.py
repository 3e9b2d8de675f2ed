"""Choose the frames of a stored video that make up each sample."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer

from data_tools.media.mask_frames import labelled_frames
from data_tools.shards.record import KEYFRAMES, VIDEOS, Record, Window

Length = Annotated[int, typer.Option(min=1, max=256, help="Frames in a training window.")]


def with_clips(record: Record, objects: Sequence[Collection[int]], length: int) -> Record:
    """Give each sentence a sample of the whole video, and one of every clip that shows its object.

    Args:
        record: A video's frames, with an annotation for each sentence.
        objects: The numbers of the objects in each mask. Empty if there are no masks, which gives no clips.
        length: Frames in a clip, which has only frames with a mask. The last clip is moved back to end with
            the video.
    """
    count = len(record.frames)
    labelled = labelled_frames(record.fields, count, len(objects))
    starts = [max(0, min(start, len(objects) - length)) for start in range(0, len(objects), length)]
    clips = [
        Window(number, labelled[start : start + length], group="clips")
        for start in starts
        for number, sentence in enumerate(record.annotations)
        if any(sentence["object"] in shown for shown in objects[start : start + length])
    ]
    videos = [Window(number, range(count), group=VIDEOS) for number in range(len(record.annotations))]
    return replace(record, windows=clips + videos)


def around_key_frames(
    annotations: Sequence[dict[str, Any]], count: int, length: int
) -> tuple[list[int], list[Window]]:
    """Choose a window of frames around each annotation's `frame`.

    Args:
        annotations: Each gets a `key_frame`, the position of its own frame in its window.
        count: Frames in the video.
        length: Frames in a window, which is shorter at either end of the video.

    Returns:
        The video's frames to store, and each annotation's window as positions among those.
    """
    starts = [annotation["frame"] - length // 2 for annotation in annotations]
    spans = [range(max(start, 0), min(start + length, count)) for start in starts]
    stored = {frame: position for position, frame in enumerate(sorted(set().union(*spans)))}
    for annotation, span in zip(annotations, spans, strict=True):
        annotation["key_frame"] = span.index(annotation["frame"])
    windows = [
        Window(position, [stored[frame] for frame in span], group=KEYFRAMES)
        for position, span in enumerate(spans)
    ]
    return list(stored), windows
