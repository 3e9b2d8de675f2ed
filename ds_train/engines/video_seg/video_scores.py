"""J and F of whole videos, as Ref-YouTube-VOS and Ref-DAVIS17 score them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from data_tools.shards.record import DAVIS, YOUTUBE
from ds_train.engines.video_seg import truth
from ds_train.engines.video_seg.metrics import boundary_accuracy, region_similarity
from ds_train.engines.video_seg.segmenter import CHUNK, Segmenter, likeliest
from ds_train.engines.video_seg.whole import Whole

_VOID = 255


class Score(NamedTuple):
    """Of one object, over its video's frames."""

    prefix: str
    annotator: int
    j: float
    f: float


def sentence_masks(segmenter: Segmenter, video: Whole, benchmark: str | None) -> Iterator[np.ndarray]:
    """For each frame, bool [sentences, height, width]."""
    for logits in segmenter.video_logits(video, None if benchmark == YOUTUBE else CHUNK):
        yield (logits > 0).cpu().numpy()


def annotator_masks(segmenter: Segmenter, video: Whole) -> Iterator[dict[int, np.ndarray]]:
    """For each frame and DAVIS annotator, the object that each pixel belongs to."""
    own = _by_annotator(video)
    objects = {
        one: np.array([0, *(video.fields[at]["object"] for at in ats)], np.uint8) for one, ats in own.items()
    }
    for logits in segmenter.video_logits(video, CHUNK):
        yield {one: objects[one][likeliest(logits[ats])] for one, ats in own.items()}


def _by_annotator(video: Whole) -> dict[int, list[int]]:
    own = defaultdict(list)
    for at, fields in enumerate(video.fields):
        own[int(fields["annotator"])].append(at)
    return own


def score_video(segmenter: Segmenter, video: Whole, benchmark: str | None) -> list[Score]:
    frames = [truth.numbers_in(payload, video.shape) for payload in video.masks]
    if benchmark == DAVIS:
        return list(score_annotators(video, list(annotator_masks(segmenter, video)), frames))
    pairs = [
        [
            _j_and_f(mask, truth.object_mask(true, fields))
            for mask, fields in zip(masks, video.fields, strict=True)
        ]
        for masks, true in zip(sentence_masks(segmenter, video, benchmark), frames, strict=True)
    ]
    return [Score("", 0, *pair) for pair in np.mean(pairs, axis=0).tolist()]


def score_annotators(
    video: Whole, found: Sequence[dict[int, np.ndarray]], frames: Sequence[np.ndarray]
) -> Iterator[Score]:
    """Each object against its own sentence's masks, and then against whichever suit it best."""
    present = sorted({int(number) for frame in frames for number in np.unique(frame)} - {0, _VOID})
    for annotator, ats in _by_annotator(video).items():
        named = sorted({video.fields[at]["object"] for at in ats})
        objects = sorted({*named, *present})
        pairs = [
            [
                [_j_and_f((masks[annotator] == ours) & (true != _VOID), true == theirs) for ours in objects]
                for theirs in objects
            ]
            for masks, true in zip(found, frames, strict=True)
        ]
        table = np.mean(pairs, axis=0)
        yield from (Score("", annotator, *table[at, at]) for at in map(objects.index, named))
        table = table[list(map(objects.index, present))]
        best = linear_sum_assignment(table.mean(axis=-1), maximize=True)
        yield from (Score("reassigned/", annotator, *pair) for pair in table[best])


def _j_and_f(found: np.ndarray, true: np.ndarray) -> tuple[float, float]:
    return region_similarity(found, true), boundary_accuracy(found, true)


def summary(scores: Iterable[Score]) -> dict[str, float]:
    """In percent: the mean over objects, and then over annotators."""
    grouped: dict[str, dict[int, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for score in scores:
        grouped[score.prefix][score.annotator].append((score.j, score.f))
    metrics: dict[str, float] = {}
    for prefix, annotators in grouped.items():
        j, f = (100 * np.mean([np.mean(pairs, axis=0) for pairs in annotators.values()], axis=0)).tolist()
        metrics |= {f"{prefix}j_and_f": (j + f) / 2, f"{prefix}j": j, f"{prefix}f": f}
    return metrics
