"""Score text-to-video retrieval and captioning, which each need a whole dataset."""

from contextlib import suppress

import numpy as np

from data_tools.errors import BadSample
from ds_train.engines.video_text.cider import cider_d
from ds_train.engines.video_text.fields import references_of
from ds_train.engines.video_text.predictor import Predictor
from ds_train.engines.video_text.videos import read_dataset
from ds_train.task import Evaluation
from ds_train.toolkit.retrieval import ranks_of, recall_at_k
from ds_train.toolkit.text import text_field


def evaluate_retrieval(predictor: Predictor, evaluation: Evaluation) -> dict[str, float]:
    """Rank all of a dataset's videos for each of its captions. A damaged video's captions are left out."""
    dataset = evaluation.dataset
    samples = dataset.samples(range(len(dataset)), fields_only=True)
    captions = {sample.row: text for sample in samples if (text := text_field(sample, "caption"))}
    by_video = read_dataset(predictor.model, evaluation, predictor.matcher(list(captions.values())))
    column_of = {dataset[row].record: column for column, row in enumerate(by_video)}
    own_video = np.array([column_of.get(dataset[row].record, -1) for row in captions])
    scores = np.stack(list(by_video.values()), axis=1)
    return retrieval_metrics(scores[own_video >= 0], own_video[own_video >= 0])


def retrieval_metrics(scores: np.ndarray, own_video: np.ndarray) -> dict[str, float]:
    """Compute the recall at 1, 5 and 10, and the median rank.

    Args:
        scores: [captions, distinct videos].
        own_video: [captions], the column of each caption's video.
    """
    ranks = ranks_of(scores, own_video)
    return recall_at_k(ranks) | {"median": int(np.median(ranks))}


def evaluate_captions(predictor: Predictor, evaluation: Evaluation) -> dict[str, float]:
    """Caption each video once, and compute `cider` against all of its captions, times 100 as in papers."""
    captions = read_dataset(predictor.model, evaluation, predictor.captions)
    references = {}
    for sample in evaluation.dataset.samples(captions, fields_only=True):
        with suppress(BadSample):  # The pass for the losses has reported it.
            references[sample.row] = references_of(sample)
    rows = [row for row in references if references[row]]
    return {"cider": 100 * cider_d([captions[row] for row in rows], [references[row] for row in rows])}
