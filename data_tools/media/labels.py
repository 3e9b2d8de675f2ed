"""Keep masks, boxes, polygons and keypoints on their pixels when an image is rotated or resized."""

from enum import StrEnum
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures, rle
from data_tools.media.pictures import UPRIGHT, Header, Size, Turn

# One labelled object in COCO's form, with any of `bbox`, `segmentation`, `keypoints` and `area`.
Instance = dict[str, Any]


class DrawnOn(StrEnum):
    """How a picture with an EXIF rotation was shown to whoever labelled it."""

    UPRIGHT = "upright"
    STORED = "stored"


def turn_needed(picture: Header, size: Size | None, drawn_on: DrawnOn | None) -> Turn:
    """Return the rotation that brings an image's labels onto the upright image.

    Args:
        picture: The image's header.
        size: The width and height at which the labels were drawn, if the source says.
        drawn_on: The user's `--drawn-on`, which is needed only where `size` cannot tell.
    """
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
    """Return the extension and bytes of a mask that fits the upright image, re-encoded only if need be."""
    mask = pictures.header(payload)
    has_own_rotation = mask.turn != UPRIGHT
    if has_own_rotation and mask.size == picture.size:
        return transform_mask(payload, mask.turn, picture.size)
    turn = turn_needed(picture, mask.stored_size, drawn_on)
    if has_own_rotation or turn != UPRIGHT:
        return transform_mask(payload, turn, picture.size)
    return pictures.checked(payload)


def transform_mask(payload: bytes, turn: Turn, size: Size) -> tuple[str, bytes]:
    """Rotate a mask and resize it to `size`. Return `"png"` and its bytes, with values and palette kept."""
    with pictures.opened(payload) as stored:
        mask = Image.fromarray(turn.pixels(np.asarray(stored)))
        if stored.mode == "P":
            mask.putpalette(stored.getpalette() or [])
        return pictures.encode(mask.resize(size, Image.Resampling.NEAREST), "png")


def transform_instance(instance: Instance, old: Size, turn: Turn, new: Size) -> Instance:
    """Return a copy of an instance that follows its image through a rotation and then a resize.

    Args:
        instance: An object that `checked_instance` has passed.
        old: The image's width and height before both.
        turn: The rotation.
        new: The image's width and height after both.
    """
    turned = np.array(turn.size(old))

    def move(flat: Any) -> np.ndarray:
        """Move points that are given as x and y in turn, and return them as [points, 2]."""
        points = np.array(flat, float).reshape(-1, 2)
        points = np.fliplr(points) if turn.transpose else points
        return (np.where((turn.flip_x, turn.flip_y), turned - points, points) * new / turned).round(3)

    moved = dict(instance)
    outline = instance.get("segmentation")
    if isinstance(outline, dict):
        mask = Image.fromarray(turn.pixels(rle.decode(outline))).resize(new, Image.Resampling.NEAREST)
        moved["segmentation"] = rle.encode(np.asarray(mask))
    elif outline:
        moved["segmentation"] = [move(ring).ravel().tolist() for ring in outline]
    if instance.get("bbox"):
        x, y, width, height = instance["bbox"]
        moved["bbox"] = box_around(move([x, y, x + width, y + height]))
    if instance.get("keypoints"):
        keypoints = np.array(instance["keypoints"], float).reshape(-1, 3)
        keypoints[:, :2] = move(keypoints[:, :2]) * keypoints.any(axis=1, keepdims=True)  # Zeros mean absent.
        moved["keypoints"] = [value for x, y, seen in keypoints.tolist() for value in (x, y, int(seen))]
    if isinstance(instance.get("area"), int | float):
        moved["area"] = round(instance["area"] * new[0] * new[1] / (old[0] * old[1]), 3)
    return moved


def box_around(points: np.ndarray) -> list[float]:
    """Return the smallest box around points [points, 2], as COCO's x, y, width and height."""
    return np.concatenate([points.min(axis=0), np.ptp(points, axis=0)]).round(3).tolist()


def instances_of(fields: dict[str, Any]) -> list[Instance]:
    """Return a sample's checked instances. There are none if `instances` is not a list of objects."""
    found = fields.get("instances")
    if isinstance(found, list) and all(isinstance(instance, dict) for instance in found):
        return list(map(checked_instance, found))
    return []


def checked_instance(instance: Instance) -> Instance:
    """Check an instance's shapes, and return it with flat lists of floats.

    Its `segmentation` is then an RLE, or a list of polygons that each give x and y in turn.
    """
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
    """Flatten `values` into finite floats, whose count must be a multiple of `multiple`."""
    try:
        numbers = np.array(values, float)
    except (ValueError, TypeError, OverflowError):
        numbers = np.array(np.nan)
    if not numbers.ndim or numbers.size % multiple or not np.isfinite(numbers).all():
        raise BadSample(f"{what} must be finite numbers in groups of {multiple}, not {str(values)[:60]}")
    return numbers.ravel().tolist()
