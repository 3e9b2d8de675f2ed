"""Time loading from a store against local files, and count the bytes and requests of an epoch."""

import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks import loaders
from benchmarks.corpus import Corpus
from benchmarks.data import drain
from benchmarks.launcher import launch
from benchmarks.store import Store
from benchmarks.timing import Comparison, race
from data_tools.reader import Dataset
from data_tools.shards.read_ahead import read_ahead
from data_tools.storage.remote import RemoteOptions
from data_tools.storage.spans import Span
from ds_train.data.order import StreamOrder
from ds_train.distributed.ranks import Ranks

_LATENCY = 0.03
# ImageNet's count and mean size.
_SAMPLES = 1_281_167
_SAMPLE_BYTES = 112_640
_SHARD_RECORDS = 2383


def _epoch(place: Any, options: RemoteOptions | None = None, ranks: Ranks | None = None) -> None:
    """Load one epoch of the dataset at `place`, with two loader workers."""
    mixture = loaders.mixture_of(Dataset(place, options), ranks.world if ranks else 1, workers=2)
    drain(loaders.ours(mixture, ranks))


def measure(corpus: Corpus) -> Iterator[str]:
    """Compare epochs over HTTP and S3 with local ones, then count requests for real and simulated ranks."""
    samples = len(corpus.dataset)
    size = sum(shard.bytes for shard in corpus.dataset.manifest.shards)
    with Store(corpus.folder, _LATENCY).running() as store:
        os.environ.update(AWS_ENDPOINT_URL=store.url, AWS_ACCESS_KEY_ID="any", AWS_SECRET_ACCESS_KEY="any")
        os.environ.update(AWS_EC2_METADATA_DISABLED="true", XDG_CACHE_HOME=str(corpus.folder))
        url = f"{store.url}/shards"
        places = {"local": corpus.dataset.path, "over HTTP": url, "through the S3 client": "s3://shards"}
        times = race({name: partial(_epoch, place) for name, place in places.items()}, 3, warm_up=0)
        local = times.pop("local")
        little = RemoteOptions(read_ahead_mb=32)
        for name, seconds in times.items():
            yield Comparison(f"An epoch {name}, 30 ms away", seconds, "local files", local, samples).row()
            short = race({name: partial(_epoch, places[name], little)}, 1, warm_up=0)[name]
            yield Comparison(
                "… with 32 MB of read-ahead", short, "local files", [statistics.median(local)], samples
            ).row()

        store.take_counts()
        launch("benchmarks.remote", corpus.folder, 2, url)
        yield "\n| One epoch | Samples | Bytes over the dataset's size | Requests |\n|---|---|---|---|"
        yield _row("2 real ranks", samples, *store.take_counts(), size)
    yield _row("1,024 simulated ranks", _SAMPLES, *simulate(_SAMPLES, 1024), _SAMPLES * _SAMPLE_BYTES)
    yield _row("8 simulated ranks", _SAMPLES, *simulate(_SAMPLES, 8), _SAMPLES * _SAMPLE_BYTES)
    yield _row(
        "8 simulated ranks of 4 lanes", _SAMPLES, *simulate(_SAMPLES, 8, lanes=4), _SAMPLES * _SAMPLE_BYTES
    )
    shared = simulate(200_000, 8, captions=20)
    yield _row("8 simulated ranks, 20 captions a record", 200_000, *shared, 10_000 * _SAMPLE_BYTES)


def _row(name: str, samples: int, requests: int, fetched: int, size: int) -> str:
    return f"| {name} | {samples:,} | {fetched / size:.3f}× | {requests:,} |"


class _Counter:
    """A store that records the size of each request, and sends nothing."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def fetch(self, spans: Sequence[Span]) -> list[bytes]:
        self.sizes.append(spans[-1].stop - spans[0].start)
        return [b""] * len(spans)


def simulate(samples: int, ranks: int, lanes: int = 1, captions: int = 1) -> tuple[int, int]:
    """Count the requests and bytes of one epoch over all ranks, with the real order and read-ahead."""
    store: Any = _Counter()
    order = StreamOrder(samples, ranks * lanes * loaders.BATCH, ranks * lanes, seed=0)

    def wants(rows: list[int]) -> tuple[Any, list[Span]]:
        places = (divmod(row // captions, _SHARD_RECORDS) for row in rows)
        spans = [
            Span(shard, record * _SAMPLE_BYTES, (record + 1) * _SAMPLE_BYTES, ()) for shard, record in places
        ]
        return store, spans

    for rank in range(ranks):
        slots = range(rank * lanes * loaders.BATCH, (rank + 1) * lanes * loaders.BATCH)
        jobs = (order.rows(step, slots) for step in range(order.steps_per_epoch))
        drain(read_ahead(jobs, wants, RemoteOptions(requests=1)))
    return len(store.sizes), sum(store.sizes)


if __name__ == "__main__":
    with Ranks.join() as joined:
        _epoch(sys.argv[-1], ranks=joined)
