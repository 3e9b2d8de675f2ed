"""What a sample says: its sentence, and the masks of the object that it refers to."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from data_tools.errors import BadSample
from data_tools.media import labels, pictures, rle
from data_tools.reader import Dataset, Sample
from ds_train.engines.video_seg.sampling import Shape
from ds_train.toolkit.coco_scores import filled


def is_labelled(dataset: Dataset) -> bool:
    return "instances" in dataset.manifest.fields or bool(
        dataset.roles(tuple(dataset.manifest.members)).masks
    )


def sentence_of(fields: Mapping[str, Any]) -> str:
    if not isinstance(sentence := fields.get("caption"), str) or not sentence.strip():
        raise BadSample("the sample has no sentence")
    return sentence


def whole_number(fields: Mapping[str, Any], name: str, limit: int) -> int:
    """A table's cells are text."""
    if not (text := str(fields.get(name))).isdecimal() or len(text) > 18 or int(text) >= limit:
        raise BadSample(f"its {name} must be a whole number below {limit:,}, not {text[:40]!r}")
    return int(text)


def object_mask(numbers: np.ndarray, fields: Mapping[str, Any]) -> np.ndarray:
    """Without an `object`, everything that a mask marks."""
    return numbers == whole_number(fields, "object", 1 << 16) if "object" in fields else numbers != 0


def mask_files(sample: Sample, positions: range | list[int]) -> list[bytes]:
    names = sample.masks
    if len(names) != sample.frame_count:
        raise BadSample(f"it has {sample.frame_count} frames but {len(names)} masks")
    return sample.read(names[at] for at in positions)


def numbers_in(payload: bytes, shape: Shape) -> np.ndarray:
    """The object that each pixel of a frame belongs to."""
    if (numbers := pictures.mask_numbers(payload)).shape != shape:
        raise BadSample("a mask is {1}×{0}, but its frame is {3}×{2}".format(*numbers.shape, *shape))
    return numbers


def still_mask(sample: Sample, shape: Shape) -> np.ndarray:
    """Of a still or a key frame: its mask file, or else all of its instances."""
    if sample.masks:
        return object_mask(numbers_in(mask_files(sample, [0])[0], shape), sample.fields)
    outlines = [found for one in labels.instances_of(sample.fields) if (found := one.get("segmentation"))]
    if not outlines:
        raise BadSample("the sample has no mask")
    masks = [rle.decode(one) if isinstance(one, dict) else filled(one, shape) for one in outlines]
    if any(mask.shape != shape for mask in masks):
        raise BadSample("its mask and its picture differ in size")
    return np.logical_or.reduce(masks)
