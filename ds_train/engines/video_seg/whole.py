"""A whole video, still or key frame with all of its sentences, for scoring and for submissions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from data_tools.reader import Dataset, Sample
from data_tools.shards.record import KEYFRAMES, VIDEOS
from ds_train.engines.video_seg import truth
from ds_train.engines.video_seg.config import Inputs
from ds_train.engines.video_seg.data import around_key_frame, resized_frames
from ds_train.engines.video_seg.sampling import Shape

_DECODED_AT_ONCE = 32


@dataclass
class Whole:
    # At the model's size.
    frames: np.ndarray
    # The original's height and width.
    shape: Shape
    # Each sentence's row and fields.
    rows: list[int]
    fields: list[dict[str, Any]]
    key_frame: int | None
    # A file for each frame of a video, or an array for each sentence of a picture. None without labels.
    masks: list[Any]

    @property
    def sentences(self) -> list[str]:
        return [one["caption"] for one in self.fields]


def first_rows(dataset: Dataset) -> tuple[list[int], list[int]]:
    """A row for each video, and one for each still or key frame."""
    groups, rows = dataset.groups, dataset.record_rows()
    videos = groups.get(VIDEOS) or groups.get("clips", range(0))
    pictures = [groups.get(kind, ()) for kind in ("stills", KEYFRAMES)]
    is_windowed = VIDEOS in groups
    return [row for row in rows if row in videos], [
        row for row in rows if not is_windowed and any(row in group for group in pictures)
    ]


def load_whole(sample: Sample, inputs: Inputs) -> Whole:
    same, is_keyed = sample.sharing_members(), sample.group == KEYFRAMES
    for one in same:
        truth.sentence_of(one.fields)
    positions = around_key_frame(sample, inputs.frames) if is_keyed else list(range(sample.frame_count))
    parts = (positions[at : at + _DECODED_AT_ONCE] for at in range(0, len(positions), _DECODED_AT_ONCE))
    frames, shape = resized_frames((pixels for part in parts for pixels in sample.pictures(part)), inputs)
    masks: list[Any] = []
    if truth.is_labelled(sample.dataset):
        if sample.group in (VIDEOS, "clips"):
            masks = truth.mask_files(sample, positions)
            for payload in masks:  # Here a damaged one costs only its video.
                numbers = truth.numbers_in(payload, shape)
            for one in same:
                truth.object_mask(numbers, one.fields)
        else:
            masks = [truth.still_mask(one, shape) for one in same]
    key_frame = inputs.frames // 2 if is_keyed else None
    return Whole(frames, shape, [one.row for one in same], [one.fields for one in same], key_frame, masks)
