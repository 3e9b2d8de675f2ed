"""Score retrieval in both directions, and zero-shot classification."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
from torch import Tensor

from ds_train.engines.image_text.embeddings import Embedder, Facts
from ds_train.toolkit.retrieval import recall_at_k

Key = TypeVar("Key")
_QUERIES_AT_ONCE = 1024


def retrieval(embedder: Embedder, facts: Sequence[Facts], images: Tensor) -> dict[str, float]:
    """Compute recall among all the distinct captions and images, in percent.

    An image may have several captions, and a caption several images. Finding any one of them counts.

    Args:
        facts: One for each sample. Those without a caption are left out.
        images: [samples, width].
    """
    pairs = [(one.record, one.caption) for one in facts if one.caption]
    records = _numbered(record for record, _ in pairs)
    captions = _numbered(caption for _, caption in pairs)
    matches = np.array([(records[record], captions[caption]) for record, caption in pairs])
    rows = {one.record: row for row, one in enumerate(facts)}
    images = images[[rows[record] for record in records]]
    texts = embedder.texts(list(captions))
    ranks = {
        "image_to_text": best_ranks(images, texts, matches),
        "text_to_image": best_ranks(texts, images, matches[:, ::-1]),
    }
    return {f"{way}/{name}": value for way in ranks for name, value in recall_at_k(ranks[way]).items()}


def zero_shot(embedder: Embedder, facts: Sequence[Facts], images: Tensor) -> dict[str, float]:
    """Compute top-1 and top-5 accuracy in percent, among the classes that the samples have."""
    labelled = {row: one.class_name for row, one in enumerate(facts) if one.class_name}
    if not labelled:
        return {}
    classes = _numbered(labelled.values())
    matches = np.array([(index, classes[name]) for index, name in enumerate(labelled.values())])
    ranks = best_ranks(images[list(labelled)], embedder.classes(list(classes)), matches)
    return {f"zero_shot/top{k}": 100 * float(np.mean(ranks <= k)) for k in (1, 5)}


def best_ranks(queries: Tensor, candidates: Tensor, matches: np.ndarray) -> np.ndarray:
    """Rank each query's best right answer among the wrong ones. A tie or a NaN counts against the model.

    Args:
        queries: [queries, width].
        candidates: [candidates, width].
        matches: [pairs, 2], the numbers of a query and of one of its right answers.

    Returns:
        [queries], from 1 for the best.
    """
    ranks = []
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        scores = (queries[start : start + _QUERIES_AT_ONCE] @ candidates.T).cpu().numpy()
        own = matches[matches[:, 0] // _QUERIES_AT_ONCE == start // _QUERIES_AT_ONCE]
        is_right = np.zeros(scores.shape, bool)
        is_right[own[:, 0] - start, own[:, 1]] = True
        best = scores.max(axis=1, where=is_right, initial=-np.inf, keepdims=True)
        ranks.append(1 + (~is_right & ~(scores < best)).sum(axis=1))
    return np.concatenate(ranks)


def _numbered(keys: Iterable[Key]) -> dict[Key, int]:
    """Number the distinct keys, in the order in which they first come."""
    return {key: number for number, key in enumerate(dict.fromkeys(keys))}
