"""Text-to-video retrieval metrics."""

import numpy as np


def retrieval_metrics(scores: np.ndarray, own_video: np.ndarray) -> dict[str, float]:
    """`scores` is [captions, distinct videos]. Ties count against a caption, so equal scores earn nothing."""
    own = scores[np.arange(len(scores)), own_video]
    ranks = (~(scores < own[:, None])).sum(axis=1)
    recalls = {f"r@{k}": 100 * float(np.mean(ranks <= k)) for k in (1, 5, 10)}
    return {**recalls, "median": int(np.median(ranks))}
