"""Score retrieval by the rank of each query's right answer."""

import numpy as np

__all__ = ["ranks_of", "recall_at_k"]


def ranks_of(scores: np.ndarray, answers: np.ndarray, tolerance: float = 0.0) -> np.ndarray:
    """Rank each query's right answer among its candidates. A tie or a NaN counts against the model.

    Args:
        scores: [queries, candidates], where higher is better.
        answers: [queries], the column of each right answer.
        tolerance: How far the right answer must lead a candidate to beat it.

    Returns:
        [queries], from 1 for the best.
    """
    right = np.take_along_axis(scores, answers[:, None], axis=1)
    return scores.shape[1] - (scores < right - tolerance).sum(axis=1)


def recall_at_k(ranks: np.ndarray) -> dict[str, float]:
    """Return `r@1`, `r@5` and `r@10`: the percentage of ranks that are at most 1, 5 and 10."""
    return {f"r@{k}": 100 * float(np.mean(ranks <= k)) for k in (1, 5, 10)}
