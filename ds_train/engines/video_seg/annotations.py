"""Read a sample's sentence, and the masks of the object that the sentence refers to."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from data_tools.errors import BadSample
from data_tools.media import labels, mask_frames, pictures, rle
from data_tools.reader import Dataset, Sample
from ds_train.engines.video_seg.config import Shape
from ds_train.toolkit.coco_scores import polygon_mask


def is_labelled(dataset: Dataset) -> bool:
    """Tell whether a dataset has masks. The test splits of benchmarks have none."""
    return "instances" in dataset.manifest.fields or bool(
        dataset.roles(tuple(dataset.manifest.members)).masks
    )


def sentence_of(fields: Mapping[str, Any]) -> str:
    """Return a sample's caption, or raise BadSample."""
    sentence = fields.get("caption")
    if not isinstance(sentence, str) or not sentence.strip():
        raise BadSample("the sample has no sentence")
    return sentence


def whole_number(fields: Mapping[str, Any], name: str, limit: int) -> int:
    """Read a field as a whole number below `limit`. It may be text, as a table's cells are."""
    text = str(fields.get(name))
    if not text.isdecimal() or len(text) > 18 or int(text) >= limit:
        raise BadSample(f"its {name} must be a whole number below {limit:,}, not {text[:40]!r}")
    return int(text)


def object_mask(objects: np.ndarray, fields: Mapping[str, Any]) -> np.ndarray:
    """Select a sample's `object` from a map of numbered objects, or every object if it names none."""
    return objects == whole_number(fields, "object", 1 << 16) if "object" in fields else objects != 0


def labelled_frames(sample: Sample) -> Sequence[int]:
    """Return the positions of the frames that have a mask, or raise BadSample if none has."""
    if not sample.masks:
        raise BadSample(f"it has {sample.frame_count} frames but 0 masks")
    return mask_frames.labelled_frames(sample.fields, sample.frame_count, len(sample.masks))


def mask_files(sample: Sample, positions: range | list[int]) -> list[bytes]:
    """Read the encoded masks of the frames at `positions`."""
    names = dict(zip(labelled_frames(sample), sample.masks, strict=True))
    return sample.read(names[index] for index in positions)


def decode_objects(payload: bytes, shape: Shape) -> np.ndarray:
    """Decode a mask file into the number of each pixel's object, as [height, width]."""
    objects = pictures.decode_mask(payload)
    if objects.shape != shape:
        raise BadSample("a mask is {1}×{0}, but its frame is {3}×{2}".format(*objects.shape, *shape))
    return objects


def still_mask(sample: Sample, shape: Shape) -> np.ndarray:
    """Return a still's or key frame's bool mask: from its mask file, or else all of its instances."""
    if sample.masks:
        return object_mask(decode_objects(mask_files(sample, [0])[0], shape), sample.fields)
    outlines = [
        instance["segmentation"]
        for instance in labels.instances_of(sample.fields)
        if instance.get("segmentation")
    ]
    if not outlines:
        raise BadSample("the sample has no mask")
    masks = [
        rle.decode(outline) if isinstance(outline, dict) else polygon_mask(outline, shape)
        for outline in outlines
    ]
    if any(mask.shape != shape for mask in masks):
        raise BadSample("its mask and its picture differ in size")
    return np.logical_or.reduce(masks)
