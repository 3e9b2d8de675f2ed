"""Score texts against every video of a dataset. A video is encoded once and stays on the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from ds_train.engines.video_text.model import VideoText
from ds_train.engines.video_text.text import Texts
from ds_train.task import Batch, Evaluation

_PAIRS_PER_PASS = 128


def match_every_video(
    model: VideoText,
    texts: Texts,
    sentences: Sequence[str],
    evaluation: Evaluation,
    read: Callable[[Tensor], Tensor],
) -> tuple[list[int], np.ndarray]:
    """The first row of each usable video, and `read` of the model's match output, as [videos, sentences]."""
    device = next(model.parameters()).device
    encoded = [texts.encode(sentence) for sentence in sentences]
    chunks = []
    for start in range(0, len(encoded), _PAIRS_PER_PASS):
        chunk = {
            name: value.to(device)
            for name, value in texts.batch(encoded[start : start + _PAIRS_PER_PASS]).items()
        }
        chunks.append((model.encode_text(chunk), chunk["text_mask"]))

    def score(batch: Batch) -> np.ndarray:
        rows = [
            torch.cat(
                [
                    read(model.match(model.fusion(video.expand(len(text), -1, -1), text, mask)))
                    for text, mask in chunks
                ]
            )
            for video in model.encode_video(batch)
        ]
        return torch.stack(rows).cpu().numpy()

    results = evaluation.map(score, evaluation.dataset.record_rows())
    if not results:
        raise UserError(f"{evaluation.dataset.path}: none of its videos can be used")
    return [row for rows, _ in results for row in rows], np.concatenate([scores for _, scores in results])
