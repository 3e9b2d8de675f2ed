"""Load a whole video, still or key frame with all of its sentences, for scoring and for submissions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from data_tools.reader import Dataset, Sample
from data_tools.shards.record import KEYFRAMES, VIDEOS
from ds_train.engines.video_seg import annotations
from ds_train.engines.video_seg.config import Inputs, Shape
from ds_train.engines.video_seg.data import around_key_frame, resized_frames

_DECODED_AT_ONCE = 32


@dataclass
class Scene:
    """A whole video, still or key frame, with every sentence about it."""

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
        return [fields["caption"] for fields in self.fields]


def first_rows(dataset: Dataset) -> tuple[list[int], list[int]]:
    """Return the first row of each video, and that of each still or key frame."""
    groups = dataset.groups
    rows = dataset.record_rows()
    if VIDEOS in groups:  # Its other rows are windows of these videos.
        return [row for row in rows if row in groups[VIDEOS]], []
    videos = [row for row in rows if row in groups.get("clips", ())]
    return videos, [
        row for row in rows if row in groups.get("stills", ()) or row in groups.get(KEYFRAMES, ())
    ]


def load_scene(sample: Sample, inputs: Inputs) -> Scene:
    """Decode a sample's frames, and check the sentence and masks of every row that shares them."""
    sharing = sample.sharing_members()
    is_key_frame = sample.group == KEYFRAMES
    for member in sharing:
        annotations.sentence_of(member.fields)
    positions = around_key_frame(sample, inputs.frames) if is_key_frame else list(range(sample.frame_count))
    if sample.masks and not is_key_frame:  # Frames without a mask cannot be scored.
        positions = list(annotations.labelled_frames(sample))
    parts = (
        positions[start : start + _DECODED_AT_ONCE] for start in range(0, len(positions), _DECODED_AT_ONCE)
    )
    frames, shape = resized_frames((pixels for part in parts for pixels in sample.pictures(part)), inputs)
    masks: list[Any] = []
    if annotations.is_labelled(sample.dataset):
        if sample.group in (VIDEOS, "clips"):
            masks = annotations.mask_files(sample, positions)
            for payload in masks:  # Check them here, where a damaged mask costs only its own video.
                objects = annotations.decode_objects(payload, shape)
            for member in sharing:
                annotations.object_mask(objects, member.fields)
        else:
            masks = [annotations.still_mask(member, shape) for member in sharing]
    key_frame = inputs.frames // 2 if is_key_frame else None
    return Scene(
        frames,
        shape,
        [member.row for member in sharing],
        [member.fields for member in sharing],
        key_frame,
        masks,
    )
