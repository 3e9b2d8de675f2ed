"""Keep masks, boxes, polygons and keypoints on their pixels when a picture is turned or resized."""

from enum import StrEnum
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures, rle
from data_tools.media.pictures import UPRIGHT, Header, Size, Turn

Instance = dict[str, Any]


class DrawnOn(StrEnum):
    """How a picture with an EXIF rotation was shown to whoever labelled it."""

    UPRIGHT = "upright"
    STORED = "stored"


def turn_needed(picture: Header, size: Size | None, drawn_on: DrawnOn | None) -> Turn:
    """What brings labels made for a picture of `size` onto the upright picture."""
    if size not in (None, picture.size, picture.stored_size):
        raise BadSample("labelled at {}×{}, but the picture is {}×{}".format(*size or (), *picture.size))
    if size and picture.size != picture.stored_size:
        return UPRIGHT if size == picture.size else picture.turn
    if picture.turn != UPRIGHT and drawn_on is None:
        # Not a BadSample: one option settles it for every such picture.
        raise UserError(
            "the picture has an EXIF rotation, and the size of its labels does not tell which way up they "
            "were drawn; pass --drawn-on upright (as viewers show it) or --drawn-on stored"
        )
    return picture.turn if drawn_on == DrawnOn.STORED else UPRIGHT


def aligned_mask(payload: bytes, picture: Header, drawn_on: DrawnOn | None) -> tuple[str, bytes]:
    """A mask that fits the upright picture: its own bytes, if it already does."""
    mask = pictures.header(payload)
    turn = mask.turn if any(mask.turn) and mask.size == picture.size else None
    turn = turn or turn_needed(picture, mask.stored_size, drawn_on)
    return (
        moved_mask(payload, turn, picture.size) if any(turn) or any(mask.turn) else pictures.checked(payload)
    )


def moved_mask(payload: bytes, turn: Turn, size: Size) -> tuple[str, bytes]:
    """A PNG with the same values and palette."""
    with pictures.opened(payload) as stored:
        mask = Image.fromarray(turn.pixels(np.asarray(stored)))
        if stored.mode == "P":
            mask.putpalette(stored.getpalette() or [])
        return pictures.encode(mask.resize(size, Image.Resampling.NEAREST), "png")


def moved_instance(instance: Instance, old: Size, turn: Turn, new: Size) -> Instance:
    """From a picture of size `old` onto that picture turned, then resized to `new`."""
    turned = np.array(turn.size(old))

    def move(flat: Any) -> np.ndarray:
        points = np.array(flat, float).reshape(-1, 2)[:, :: -1 if turn.transpose else 1]
        return (np.where((turn.flip_x, turn.flip_y), turned - points, points) * new / turned).round(3)

    moved, outline = dict(instance), instance.get("segmentation")
    if isinstance(outline, dict):
        mask = Image.fromarray(turn.pixels(rle.decode(outline))).resize(new, Image.Resampling.NEAREST)
        moved["segmentation"] = rle.encode(np.asarray(mask))
    elif outline:
        moved["segmentation"] = [move(ring).ravel().tolist() for ring in outline]
    if box := instance.get("bbox"):
        moved["bbox"] = box_around(move([box[0], box[1], box[0] + box[2], box[1] + box[3]]))
    if instance.get("keypoints"):
        keypoints = np.array(instance["keypoints"], float).reshape(-1, 3)
        keypoints[:, :2] = move(keypoints[:, :2]) * keypoints.any(axis=1, keepdims=True)  # Zeros mean absent.
        moved["keypoints"] = [value for x, y, seen in keypoints.tolist() for value in (x, y, int(seen))]
    if isinstance(instance.get("area"), int | float):
        moved["area"] = round(instance["area"] * new[0] * new[1] / (old[0] * old[1]), 3)
    return moved


def box_around(points: np.ndarray) -> list[float]:
    low, high = points.min(axis=0), points.max(axis=0)
    return np.concatenate([low, high - low]).round(3).tolist()


def instances_of(fields: dict[str, Any]) -> list[Instance]:
    """Checked. A field of that name with anything but objects in it is the user's own affair."""
    found = fields.get("instances")
    if isinstance(found, list) and all(isinstance(instance, dict) for instance in found):
        return list(map(checked_instance, found))
    return []


def checked_instance(instance: Instance) -> Instance:
    """COCO's shapes, with `segmentation` an RLE or a list of rings, each of x and y in turn."""
    outline = instance.get("segmentation")
    if isinstance(outline, dict):
        rle.runs_of(outline)
    elif outline:
        rings = outline if isinstance(outline, list) and isinstance(outline[0], list) else [outline]
        instance = {**instance, "segmentation": [_numbers(ring, 2, "a polygon") for ring in rings if ring]}
    if instance.get("bbox"):
        instance = {**instance, "bbox": _numbers(instance["bbox"], 4, "'bbox'")}
        if len(instance["bbox"]) != 4:
            raise BadSample("'bbox' must be four numbers")
    if instance.get("keypoints"):
        instance = {**instance, "keypoints": _numbers(instance["keypoints"], 3, "'keypoints'")}
    return instance


def _numbers(values: Any, multiple: int, what: str) -> list[float]:
    try:
        numbers = np.array(values, float)
    except (ValueError, TypeError, OverflowError):
        numbers = np.array(np.nan)
    if not numbers.ndim or numbers.size % multiple or not np.isfinite(numbers).all():
        raise BadSample(f"{what} must be finite numbers in groups of {multiple}, not {str(values)[:60]}")
    return numbers.ravel().tolist()
