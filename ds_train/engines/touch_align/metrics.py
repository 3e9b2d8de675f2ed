"""Score touch-to-vision and touch-to-text retrieval.

The number of candidates is fixed, so that figures compare between datasets.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ds_train.engines.touch_align.config import Retrieval
from ds_train.task import Batch, Evaluation, Pairs
from ds_train.toolkit.reproducibility import derive_seed
from ds_train.toolkit.retrieval import ranks_of, recall_at_k


def evaluate_retrieval(
    config: Retrieval, pairs_of: Callable[[Batch], dict[str, Pairs]], evaluation: Evaluation
) -> dict[str, float]:
    """Retrieve each touch's photo and caption. Photos are told apart by item, and captions by their words.

    Args:
        config: The recipe's `retrieval`.
        pairs_of: Gives a batch's embeddings, by contrastive term.
        evaluation: A pass over the data.
    """

    def embed(batch: Batch) -> dict[str, list[Any]]:
        pairs = pairs_of(batch)
        with_photo = [batch["fields"][row] for row in batch["aligned"][batch["touches_with_photo"]].tolist()]
        items = [str(fields.get("item", fields.get("id"))) for fields in with_photo]
        return {
            "vision": _keyed_pairs(pairs["touch_vision"], items),
            "text": _keyed_pairs(pairs["touch_text"], batch["tokens"]),
        }

    parts = evaluation.map(embed, evaluation.dataset.spread(config.samples))
    metrics: dict[str, float] = {}
    for modality in ("vision", "text"):
        pairs = [pair for _, part in parts for pair in part[modality]]
        if pairs:
            queries, targets, keys = zip(*pairs, strict=True)
            scores = recalls(np.stack(queries), np.stack(targets), keys, config.among)
            metrics |= {f"touch_to_{modality}/{name}": value for name, value in scores.items()}
    return metrics


def _keyed_pairs(pairs: Pairs, keys: Sequence[Hashable]) -> list[Any]:
    """List each pair's query, target and key."""
    return list(zip(pairs.first.cpu().numpy(), pairs.second.cpu().numpy(), keys, strict=True))


def recalls(
    queries: np.ndarray, targets: np.ndarray, keys: Sequence[Hashable], among: int
) -> dict[str, float]:
    """Compute recall at k, where each query's target competes with one target of each of some other keys.

    Args:
        queries: [pairs, width].
        targets: [pairs, width].
        keys: One for each pair. Targets with the same key are alike, such as the photos of one item.
        among: The number of candidates for each query. It is lowered to the number of distinct keys.

    Returns:
        `r@1`, `r@5`, `r@10` and `among`, or nothing if there are not two keys.
    """
    order = sorted(dict.fromkeys(keys), key=lambda key: derive_seed("retrieval", str(key)))
    among = min(among, len(order))
    if among < 2:
        return {}
    first_target = dict(zip(reversed(keys), targets[::-1], strict=True))
    rivals = np.stack([first_target[key] for key in order])
    # A key's rivals are those of the keys that follow it, around the shuffled order.
    following = {key: (index + np.arange(1, among)) % len(order) for index, key in enumerate(order)}
    # A matrix product's last bits would depend on how many threads a rank has.
    scores = [
        (np.vstack([target, rivals[following[key]]]) * query).sum(axis=1)
        for query, target, key in zip(queries, targets, keys, strict=True)
    ]
    ranks = ranks_of(np.stack(scores), np.zeros(len(scores), int), tolerance=1e-6)
    return recall_at_k(ranks) | {"among": among}
