"""Score whole videos by J and F (Perazzi et al. 2016), as Ref-YouTube-VOS and Ref-DAVIS17 do."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from data_tools.shards.record import DAVIS, YOUTUBE
from ds_train.engines.video_seg import annotations
from ds_train.engines.video_seg.scenes import Scene
from ds_train.engines.video_seg.segmenter import CHUNK, Segmenter, likeliest

# How far a boundary may stray, as a share of the image's diagonal.
_TOLERANCE = 0.008
# DAVIS's label for pixels that are not scored.
_VOID = 255


def region_similarity(predicted: np.ndarray, true: np.ndarray) -> float:
    """Compute J, the IoU of two bool masks. Two empty masks agree."""
    union = np.count_nonzero(predicted | true)
    return np.count_nonzero(predicted & true) / union if union else 1.0


def boundary_accuracy(predicted: np.ndarray, true: np.ndarray) -> float:
    """Compute F, the F-measure of two bool masks' boundaries.

    Looking up nearest neighbours equals DAVIS's dilation by a disc, and is quicker.
    """
    predicted_edge, true_edge = _boundary(predicted), _boundary(true)
    if not len(predicted_edge) or not len(true_edge):
        return float(len(predicted_edge) == len(true_edge))
    radius = math.ceil(_TOLERANCE * math.hypot(*true.shape)) + 1e-6
    precision, recall = (
        float(np.isfinite(KDTree(others).query(points, distance_upper_bound=radius)[0]).mean())
        for points, others in ((predicted_edge, true_edge), (true_edge, predicted_edge))
    )
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    """List the pixels that differ from their right, lower or lower-right neighbour, as [pixels, 2]."""
    around = np.pad(mask, (0, 1), "edge")
    differs = (mask != around[:-1, 1:]) | (mask != around[1:, :-1]) | (mask != around[1:, 1:])
    return np.column_stack(np.divmod(np.flatnonzero(differs), mask.shape[1]))


class Score(NamedTuple):
    """One object's J and F, averaged over its video's frames. `prefix` goes before the metrics' names."""

    prefix: str
    annotator: int
    j: float
    f: float


def sentence_masks(segmenter: Segmenter, video: Scene, benchmark: str | None) -> Iterator[np.ndarray]:
    """Yield, for each frame, bool [sentences, height, width]. Ref-YouTube-VOS sees a video at once."""
    for logits in segmenter.video_logits(video, None if benchmark == YOUTUBE else CHUNK):
        yield (logits > 0).cpu().numpy()


def annotator_masks(segmenter: Segmenter, video: Scene) -> Iterator[dict[int, np.ndarray]]:
    """Yield, for each frame, the object that each pixel belongs to by each DAVIS annotator's sentences."""
    sentences = _by_annotator(video)
    objects = {
        annotator: np.array([0, *(video.fields[index]["object"] for index in indices)], np.uint8)
        for annotator, indices in sentences.items()
    }
    for logits in segmenter.video_logits(video, CHUNK):
        yield {
            annotator: objects[annotator][likeliest(logits[indices])]
            for annotator, indices in sentences.items()
        }


def _by_annotator(video: Scene) -> dict[int, list[int]]:
    """Group the indices of a video's sentences by who wrote them."""
    by_annotator = defaultdict(list)
    for index, fields in enumerate(video.fields):
        by_annotator[int(fields["annotator"])].append(index)
    return by_annotator


def score_video(segmenter: Segmenter, video: Scene, benchmark: str | None) -> list[Score]:
    """Segment a video, and score each of its sentences as the benchmark does."""
    frames = [annotations.decode_objects(payload, video.shape) for payload in video.masks]
    if benchmark == DAVIS:
        return list(score_annotators(video, list(annotator_masks(segmenter, video)), frames))
    pairs = [
        [
            _j_and_f(mask, annotations.object_mask(true, fields))
            for mask, fields in zip(masks, video.fields, strict=True)
        ]
        for masks, true in zip(sentence_masks(segmenter, video, benchmark), frames, strict=True)
    ]
    return [Score("", 0, *pair) for pair in np.mean(pairs, axis=0).tolist()]


def score_annotators(
    video: Scene, predicted: Sequence[dict[int, np.ndarray]], frames: Sequence[np.ndarray]
) -> Iterator[Score]:
    """Score each DAVIS object against its own sentence's masks, and then against the best assignment.

    Args:
        video: Its fields say which annotator and object each sentence is of.
        predicted: What `annotator_masks` yields.
        frames: Each frame's true objects, as [height, width].
    """
    present = sorted({int(number) for frame in frames for number in np.unique(frame)} - {0, _VOID})
    for annotator, indices in _by_annotator(video).items():
        named = sorted({video.fields[index]["object"] for index in indices})
        objects = sorted({*named, *present})
        pairs = [
            [
                [
                    _j_and_f((masks[annotator] == predicted_object) & (true != _VOID), true == true_object)
                    for predicted_object in objects
                ]
                for true_object in objects
            ]
            for masks, true in zip(predicted, frames, strict=True)
        ]
        table = np.mean(pairs, axis=0)  # [true objects, predicted objects, J and F]
        yield from (Score("", annotator, *table[index, index]) for index in map(objects.index, named))
        table = table[list(map(objects.index, present))]
        best = linear_sum_assignment(table.mean(axis=-1), maximize=True)
        yield from (Score("reassigned/", annotator, *pair) for pair in table[best])


def _j_and_f(predicted: np.ndarray, true: np.ndarray) -> tuple[float, float]:
    return region_similarity(predicted, true), boundary_accuracy(predicted, true)


def summarize(scores: Iterable[Score]) -> dict[str, float]:
    """Average J and F over objects, and then over annotators, in percent. Their order changes no bit."""
    grouped: dict[str, dict[int, list[Score]]] = defaultdict(lambda: defaultdict(list))
    for score in scores:
        grouped[score.prefix][score.annotator].append(score)
    metrics: dict[str, float] = {}
    for prefix, annotators in grouped.items():
        j = 100 * fmean(fmean(score.j for score in own) for own in annotators.values())
        f = 100 * fmean(fmean(score.f for score in own) for own in annotators.values())
        metrics |= {f"{prefix}j_and_f": (j + f) / 2, f"{prefix}j": j, f"{prefix}f": f}
    return metrics
