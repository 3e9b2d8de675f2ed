"""Bring the ranks' timings together in a table whose size does not grow with a large job."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, distributed

from ds_train.distributed.ranks import Ranks
from ds_train.tracking.meter import Reading

# So many ranks have a row. In a larger job they give the median, and one more row has the extremes.
ROWS = 256
_TICKS_PER_SECOND = 1e6


def reading_table(ranks: Ranks, values: Sequence[float]) -> Tensor:
    """Return this rank's share of a table of readings, without waiting for the device. All ranks call it.

    Args:
        values: This rank's `Reading`, or nothing.

    Returns:
        [rows, fields], on the device. Summed over the ranks, each row is a `Reading`.
    """
    if not values:
        return ranks.tensor(np.zeros((0, 0)))
    own = Reading(*values)._replace(rank=ranks.rank)
    table = np.zeros((min(ranks.world, ROWS), len(own)))
    table[ranks.rank : ranks.rank + 1] = own
    if ranks.world <= ROWS:
        return ranks.tensor(table)

    # The rank rides in the lowest digits of its time, so the largest time names its rank.
    busy_and_rank = round((own.data_wait + own.forward) * _TICKS_PER_SECOND) * ranks.world + ranks.rank
    largest = ranks.tensor([own.data_wait, busy_and_rank, own.peak_bytes])
    distributed.all_reduce(largest, distributed.ReduceOp.MAX)
    data_wait, slowest, peak_bytes = largest
    busy = slowest // ranks.world / _TICKS_PER_SECOND
    extremes = torch.stack([data_wait, busy - data_wait, peak_bytes, slowest % ranks.world])
    return torch.cat([ranks.tensor(table), extremes[None] * ranks.is_rank_zero])
