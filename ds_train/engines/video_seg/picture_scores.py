"""Mask AP, IoU and precision of stills and key frames, as A2D-Sentences scores them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from ds_train.engines.video_seg.segmenter import Segmenter
from ds_train.engines.video_seg.whole import Whole
from ds_train.toolkit.coco_scores import Json, mask_precision

_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)


class Answer(NamedTuple):
    """To one sentence, which COCO's formats take for an image. Its id is the dataset's row."""

    image: Json
    # One for each query.
    results: list[Json]
    # None without labels.
    truth: Json | None
    # Of the best query with the truth, in pixels.
    intersection: int = 0
    union: int = 0


def answers(segmenter: Segmenter, picture: Whole) -> list[Answer]:
    found = []
    for at, (masks, scores) in enumerate(segmenter.candidates(picture)):
        fields = picture.fields[at]
        place: Json = {"image_id": picture.rows[at], "category_id": 1}
        image: Json = {"id": picture.rows[at], "height": picture.shape[0], "width": picture.shape[1]}
        image["source"] = fields.get("id")
        image.update((key, fields[key]) for key in ("caption", "frame") if key in fields)
        results = [
            place | {"segmentation": _rle(mask), "score": score}
            for mask, score in zip(masks, scores, strict=True)
        ]
        if not picture.masks:
            found.append(Answer(image, results, None))
            continue
        best, true = masks[np.argmax(scores)], picture.masks[at]
        # COCO takes an annotation's id of 0 for no match.
        truth = place | {
            "id": picture.rows[at] + 1,
            "segmentation": _rle(true),
            "area": int(true.sum()),
            "iscrowd": 0,
        }
        found.append(Answer(image, results, truth, int((best & true).sum()), int((best | true).sum())))
    return found


def _rle(mask: np.ndarray) -> Json:
    encoded = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def coco_truth(found: Sequence[Answer]) -> Json:
    return {
        "info": {},
        "categories": [{"id": 1, "name": "referred object"}],
        "images": [answer.image for answer in found],
        "annotations": [answer.truth for answer in found if answer.truth],
    }


def coco_results(found: Sequence[Answer]) -> list[Json]:
    return [result for answer in found for result in answer.results]


def summary(found: Sequence[Answer]) -> dict[str, float]:
    """In percent."""
    intersections, unions = np.array([(answer.intersection, answer.union) for answer in found]).T
    ious = np.where(unions, intersections / unions.clip(min=1), 1)
    shares = {
        **mask_precision(coco_truth(found), coco_results(found)),
        "overall_iou": intersections.sum() / max(1, unions.sum()),
        "mean_iou": ious.mean(),
        **{f"p@{threshold}": (ious > threshold).mean() for threshold in _THRESHOLDS},
    }
    return {name: 100 * float(share) for name, share in shares.items()}
