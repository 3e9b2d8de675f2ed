"""Retrieval among a fixed number of candidates, so that figures compare between datasets."""

from collections.abc import Hashable, Sequence

import numpy as np

from ds_train.util.seeds import derive_seed


def recalls(
    queries: np.ndarray, targets: np.ndarray, keys: Sequence[Hashable], among: int
) -> dict[str, float]:
    """Each query's own target competes with one target from each of `among` − 1 other keys.

    Targets with one key are alike, such as the photos of one item. A tie counts against the model.
    """
    firsts: dict[Hashable, int] = {}
    for at, key in enumerate(keys):
        firsts.setdefault(key, at)
    if (among := min(among, len(firsts))) < 2:
        return {}
    order = sorted(firsts, key=lambda key: derive_seed("retrieval", str(key)))
    places, rivals = {key: at for at, key in enumerate(order)}, targets[[firsts[key] for key in order]]
    beaten = []
    for query, target, key in zip(queries, targets, keys, strict=True):
        scores = np.vstack([target, rivals[(places[key] + np.arange(1, among)) % len(order)]]) @ query
        beaten.append(among - 1 - (scores[1:] < scores[0] - 1e-6).sum())
    return {f"r@{top}": 100 * float(np.mean(np.array(beaten) < top)) for top in (1, 5, 10)} | {"among": among}
