"""Match masks to the frames that they label, as videos often have a mask on only some frames."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from data_tools.errors import BadSample

# The field that gives the frame of each mask, from 0, where not every frame has one.
FIELD = "mask_frames"
_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")


def labelled_frames(fields: Mapping[str, Any], frames: int, masks: int) -> Sequence[int]:
    """Return the frame of each mask of a record or a sample, given how many it has of both."""
    if masks in (0, frames):
        return range(masks)
    listed = fields.get(FIELD)
    is_list = isinstance(listed, list) and all(type(at) is int and 0 <= at < frames for at in listed)
    if not listed or not is_list or not len(listed) == len(set(listed)) == masks:
        raise BadSample(f"it has {frames} frames but {masks} masks")
    return listed


def matched_to_files(frames: Sequence[str], masks: Sequence[str]) -> Sequence[int]:
    """Return each mask's frame: the one with the same name, or else with the same number in its name.

    Where there are as many masks as frames, and their names have nothing in common, their order decides.
    """
    for key in (_stem, _number):
        positions = {key(name): position for position, name in enumerate(frames)}
        keys = list(map(key, masks))
        if None in keys or len(positions) < len(frames) or len(set(keys)) < len(masks):
            continue
        strays = [name for name in masks if key(name) not in positions]
        if not strays:
            return [positions[one] for one in keys]
        if key is _stem and len(strays) < len(masks):
            raise BadSample(f"{strays[0]}: no frame has this mask's name")
    if len(masks) != len(frames):
        raise BadSample(
            f"{masks[-1]}: there are {len(frames)} frames but {len(masks)} masks, whose names do not tell"
        )
    return range(len(masks))


def matched_to_video(frames: int, masks: Sequence[str]) -> Sequence[int]:
    """Return each mask's frame in a video. If only some have one, the masks' names number them from 0."""
    if len(masks) == frames:
        return range(frames)
    numbers = {number for number in map(_number, masks) if number is not None and number < frames}
    # Without a mask for frame 0, the names might count from 1.
    if len(numbers) < len(masks) or 0 not in numbers:
        raise BadSample(
            f"{masks[-1]}: there are {frames} frames but {len(masks)} masks; name each by its frame, "
            f"starting with frame 0, or list the frames in a column {FIELD!r}"
        )
    return [_number(name) or 0 for name in masks]


def _stem(name: str) -> str:
    return PurePosixPath(name).stem.lower()


def _number(name: str) -> int | None:
    found = _LAST_NUMBER.search(_stem(name))
    return int(found[1]) if found else None
