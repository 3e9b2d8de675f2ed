"""Start as one of eight ranks on a remote dataset, and print what that took. `scale.py` runs this."""

import json
import sys
import time
from itertools import islice

import psutil

from benchmarks import loaders
from data_tools.reader import Dataset
from ds_train.distributed.ranks import Ranks

_RANKS = 8
# About one window of the order, during which the read-ahead goes two more deep.
_BATCHES = 1000


def main(url: str, started_at: float) -> None:
    """Print the seconds and CPU seconds to the first batch, and the peak MiB of rank and workers."""
    dataset = Dataset(url)
    dataset.check_shards()
    mixture = loaders.mixture_of(dataset, _RANKS, workers=2)
    batches = loaders.ours(mixture, Ranks(rank=3, world=_RANKS))
    next(batches)
    seconds = time.time() - started_at
    cpu_seconds = time.process_time()
    rank = psutil.Process()
    peak = 0
    for _ in islice(batches, 0, _BATCHES, 100):
        # A worker shares most of its pages with the rank, so only those of its own are added.
        workers = sum(worker.memory_full_info().uss for worker in rank.children())
        peak = max(peak, rank.memory_info().rss + workers)
    print(json.dumps([seconds, cpu_seconds, peak / 2**20]))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
