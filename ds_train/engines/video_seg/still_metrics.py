"""Score stills and key frames by mask AP, IoU and precision, as A2D-Sentences does."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from ds_train.engines.video_seg.scenes import Scene
from ds_train.engines.video_seg.segmenter import Segmenter
from ds_train.toolkit.coco_scores import Json, mask_precision

_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)


class Answer(NamedTuple):
    """The model's answer to one sentence. COCO's formats take it for an image, whose id is its row."""

    image: Json
    # One for each query.
    results: list[Json]
    # None without labels.
    truth: Json | None
    # The best query's overlap with the true mask, in pixels.
    intersection: int = 0
    union: int = 0


def answer_sentences(segmenter: Segmenter, scene: Scene) -> list[Answer]:
    """Segment a still or key frame for each of its sentences."""
    answers = []
    for index, (masks, scores) in enumerate(segmenter.candidates(scene)):
        fields = scene.fields[index]
        ids: Json = {"image_id": scene.rows[index], "category_id": 1}
        image: Json = {"id": scene.rows[index], "height": scene.shape[0], "width": scene.shape[1]}
        image["source"] = fields.get("id")
        image.update((key, fields[key]) for key in ("caption", "frame") if key in fields)
        results = [
            ids | {"segmentation": _rle(mask), "score": score}
            for mask, score in zip(masks, scores, strict=True)
        ]
        if not scene.masks:
            answers.append(Answer(image, results, None))
            continue
        best = masks[np.argmax(scores)]
        true = scene.masks[index]
        # COCO takes an annotation's id of 0 for no match.
        truth = ids | {
            "id": scene.rows[index] + 1,
            "segmentation": _rle(true),
            "area": int(true.sum()),
            "iscrowd": 0,
        }
        answers.append(Answer(image, results, truth, int((best & true).sum()), int((best | true).sum())))
    return answers


def _rle(mask: np.ndarray) -> Json:
    """Encode a bool mask as COCO's run lengths."""
    encoded = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def coco_truth(answers: Sequence[Answer]) -> Json:
    """Gather the images and true masks, as a COCO annotation file holds them."""
    return {
        "info": {},
        "categories": [{"id": 1, "name": "referred object"}],
        "images": [answer.image for answer in answers],
        "annotations": [answer.truth for answer in answers if answer.truth],
    }


def coco_results(answers: Sequence[Answer]) -> list[Json]:
    """Gather every query's mask and score, as a COCO results file holds them."""
    return [result for answer in answers for result in answer.results]


def summarize(answers: Sequence[Answer]) -> dict[str, float]:
    """Compute AP, overall and mean IoU, and the precision at each IoU threshold, in percent."""
    intersections, unions = np.array([(answer.intersection, answer.union) for answer in answers]).T
    ious = np.where(unions, intersections / unions.clip(min=1), 1)
    shares = {
        **mask_precision(coco_truth(answers), coco_results(answers)),
        "overall_iou": intersections.sum() / max(1, unions.sum()),
        "mean_iou": fmean(ious),
        **{f"p@{threshold}": (ious > threshold).mean() for threshold in _THRESHOLDS},
    }
    return {name: 100 * float(share) for name, share in shares.items()}
