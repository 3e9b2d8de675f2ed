"""Match sentences with every video of a dataset, to search it or to answer a question about each video."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train.engines.video_text.data import Texts
from ds_train.engines.video_text.model import VideoText
from ds_train.task import Batch, Evaluation

_PAIRS_PER_PASS = 128


def match_every_video(
    model: VideoText,
    texts: Texts,
    sentences: Sequence[str],
    evaluation: Evaluation,
    readout: Callable[[Tensor], Tensor],
) -> tuple[list[int], np.ndarray]:
    """Run the model on every pair of a sentence and a video. Each of either is encoded only once.

    Args:
        model: The whole model.
        texts: Its tokenizer.
        sentences: The captions or questions.
        evaluation: A pass over the videos.
        readout: Reduces what `VideoText.match` gives, [pairs, outputs], to [pairs].

    Returns:
        The first dataset row of each usable video, and the readouts as [videos, sentences].
    """
    device = next(model.parameters()).device
    encoded = [texts.encode(sentence) for sentence in sentences]
    chunks = []
    for start in range(0, len(encoded), _PAIRS_PER_PASS):
        chunk = texts.batch(encoded[start : start + _PAIRS_PER_PASS])
        chunk = {name: value.to(device) for name, value in chunk.items()}
        chunks.append((model.encode_text(chunk), chunk["text_mask"]))

    def match_video(video: Tensor) -> Tensor:
        fused = (model.fusion(video.expand(len(text), -1, -1), text, mask) for text, mask in chunks)
        return torch.cat([readout(model.match(pairs)) for pairs in fused])

    def match_batch(batch: Batch) -> np.ndarray:
        return torch.stack([match_video(video) for video in model.encode_video(batch)]).cpu().numpy()

    results = evaluation.map(match_batch, evaluation.dataset.record_rows())
    if not results:
        raise UserError(f"{evaluation.dataset.path}: none of its videos can be used")
    return [row for rows, _ in results for row in rows], np.concatenate([scores for _, scores in results])


def best_videos(
    dataset: Dataset, rows: Sequence[int], scores: np.ndarray, top: int
) -> Iterator[dict[str, Any]]:
    """Yield a result for each of the `top` videos, best first. `rows` and `scores` are both [videos]."""
    for rank, index in enumerate(np.argsort(-scores, kind="stable")[:top], 1):
        fields = dataset[rows[index]].fields
        yield {
            "rank": rank,
            "id": fields["id"],
            "score": round(scores[index].item(), 4),
            "caption": fields.get("caption"),
        }
