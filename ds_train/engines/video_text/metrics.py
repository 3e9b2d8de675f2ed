"""Score text-to-video retrieval."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ds_train.engines.video_text.data import Texts
from ds_train.engines.video_text.model import VideoText
from ds_train.engines.video_text.predict import match_every_video
from ds_train.task import Evaluation
from ds_train.toolkit.retrieval import ranks_of, recall_at_k
from ds_train.toolkit.text import text_field


def evaluate_retrieval(
    model: VideoText, texts: Texts, evaluation: Evaluation, readout: Callable[[Tensor], Tensor]
) -> dict[str, float]:
    """Rank all of a dataset's videos for each of its captions. A damaged video's captions are left out."""
    dataset = evaluation.dataset
    samples = dataset.samples(range(len(dataset)), fields_only=True)
    captions = {sample.row: text for sample in samples if (text := text_field(sample, "caption"))}
    videos, scores = match_every_video(model, texts, list(captions.values()), evaluation, readout)
    column_of = {dataset[row].record: column for column, row in enumerate(videos)}
    own_video = np.array([column_of.get(dataset[row].record, -1) for row in captions])
    return retrieval_metrics(scores.T[own_video >= 0], own_video[own_video >= 0])


def retrieval_metrics(scores: np.ndarray, own_video: np.ndarray) -> dict[str, float]:
    """Compute the recall at 1, 5 and 10, and the median rank.

    Args:
        scores: [captions, distinct videos].
        own_video: [captions], the column of each caption's video.
    """
    ranks = ranks_of(scores, own_video)
    return recall_at_k(ranks) | {"median": int(np.median(ranks))}
