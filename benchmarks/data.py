"""Time reading and loading on one core, against TSV, webdataset, mosaicml-streaming and energon."""

import os
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from benchmarks import loaders
from benchmarks.corpus import Corpus, build_corpus, large_photos
from benchmarks.timing import Comparison, race
from data_tools.media import pictures
from ds_train.data import transforms

_ROUNDS = 61
_FRAMES_PER_ROUND = 64


def drain(items: Iterable[Any]) -> None:
    """Run through the items, and keep none of them."""
    deque(items, maxlen=0)


def _by_offset(corpus: Corpus, order: Iterable[int]) -> Iterator[tuple[str, list[bytes]]]:
    """Read each row's caption and encoded frames through our index."""
    for row in order:
        sample = corpus.dataset[row]
        yield sample.fields["caption"], sample.read(sample.frames)


def _shuffled(corpus: Corpus) -> list[int]:
    return random.Random(0).sample(range(len(corpus.dataset)), len(corpus.dataset))


def reading(corpus: Corpus) -> Iterator[Comparison]:
    """Compare reading samples without decoding them, from the page cache and from the disk."""
    order = _shuffled(corpus)
    tsv = loaders.Tsv(corpus, lambda payload: payload)
    rivals = {
        "ours": lambda: drain(_by_offset(corpus, order)),
        "TSV": lambda: drain(map(tsv.__getitem__, order)),
    }
    warm = race(rivals, 15)
    cold = race(rivals, 5, before=corpus.evict)
    yield Comparison("Reading, from the page cache", warm["ours"], "TSV", warm["TSV"], len(order))
    yield Comparison("Reading, cold", cold["ours"], "TSV", cold["TSV"], len(order))


@contextmanager
def _one_core() -> Iterator[None]:
    """Keep this process on one core, because some rivals have threads of their own."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def loading(corpus: Corpus, kind: str) -> Iterator[str]:
    """Compare our loader with each rival, and say where our time goes.

    The loaders run on from round to round, so the time that some take to fill a buffer does not count.
    """
    frames = corpus.dataset[0].frame_count
    batches = max(1, _FRAMES_PER_ROUND // (frames * loaders.BATCH))
    samples = batches * loaders.BATCH
    mixture = loaders.mixture_of(corpus.dataset, epochs=1000)
    with _one_core():
        streams = {
            "ours": loaders.ours(mixture),
            "normalised": map(transforms.normalize, loaders.ours(mixture)),
        }
        for name, loader in loaders.rivals().items():
            streams[name] = loader(corpus, loaders.usual_transform, 0)
            streams[f"{name}, ours"] = loader(corpus, loaders.our_transform, 0)
        rounds = {name: partial(_take, stream, batches) for name, stream in streams.items()}
        times = race(rounds | _stages(corpus, samples), _ROUNDS, warm_up=3, clock=time.process_time)

    def row(name: str, ours: str, baseline: str, label: str = "") -> str:
        return Comparison(name, times[ours], label or baseline, times[baseline], samples).row()

    for name in loaders.rivals():
        yield row(f"Loading {kind}, with our transforms on both sides", "ours", f"{name}, ours", name)
    best = min(loaders.rivals(), key=lambda name: sum(times[name]))
    yield row("… against Pillow's transforms and normalisation", "ours", best)
    yield row("… against those, if ours normalises on that core too", "normalised", best)
    yield row("… as a share of the limit", "ours", "decoding", "JPEG decoding alone")
    stages = ("reading", "reduced decoding", "cropping")
    each = {name: statistics.mean(times[name]) / samples * 1e6 for name in ("ours", *stages)}
    rest = each["ours"] - sum(each[name] for name in stages)
    parts = ", ".join(f"{name} {each[name]:,.0f}" for name in stages)
    yield f"| … in µs per sample: {parts}, order and stacking {rest:,.0f} | | | |"


def loading_in_workers(corpus: Corpus, kind: str) -> Iterator[Comparison]:
    """Compare the loaders as training uses them, with a worker, by the CPU time of both processes."""
    batches = max(2, 2 * _FRAMES_PER_ROUND // (corpus.dataset[0].frame_count * loaders.BATCH))
    makers = {"ours": lambda: loaders.ours(loaders.mixture_of(corpus.dataset, workers=1, epochs=1000))}
    for name, loader in loaders.rivals().items():
        makers[name] = partial(loader, corpus, loaders.our_transform, 1)
    streams = {}
    workers = {}
    times: dict[str, list[float]] = {name: [] for name in makers}
    with _one_core():
        for name, make in makers.items():
            others = set(psutil.Process().children())
            streams[name] = make()
            _take(streams[name], 3 * batches)
            workers[name] = set(psutil.Process().children()) - others
        # A worker goes on prefetching after its turn, so its time is counted from one turn to the next.
        spent = {name: _cpu_seconds(workers[name]) for name in makers}
        for _ in range(_ROUNDS // 2):
            for name, stream in streams.items():
                start = time.process_time()
                _take(stream, batches)
                own = time.process_time() - start
                before = spent[name]
                spent[name] = _cpu_seconds(workers[name])
                times[name].append(own + spent[name] - before)
    for name in loaders.rivals():
        label = f"Loading {kind} through a worker, with our transforms on both sides"
        yield Comparison(label, times["ours"], name, times[name], batches * loaders.BATCH)


def _cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Return the CPU time of all threads of these processes. psutil's is only as fine as 10 ms."""
    files = (file for one in processes for file in Path(f"/proc/{one.pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def large(folder: Path, source: Path | None) -> Comparison:
    """Compare loading 4-megapixel photos with reduced decoding, and with decoding them at their full size."""
    mixture = loaders.mixture_of(build_corpus(folder, 16, large_photos(source)).dataset, epochs=1000)
    streams = {"reduced": loaders.ours(mixture), "full": loaders.ours(mixture, short_side=None)}
    rounds = {name: partial(_take, stream, 1) for name, stream in streams.items()}
    times = race(rounds, 15, clock=time.process_time)
    name = "Loading 4-megapixel photos to 224²"
    return Comparison(name, times["reduced"], "decoding at full size", times["full"], loaders.BATCH)


def _take(stream: Iterator[Any], count: int) -> None:
    drain(islice(stream, count))


def _stages(corpus: Corpus, samples: int) -> dict[str, Callable[[], None]]:
    """Return one round's work for each stage of our loader alone."""
    order = _shuffled(corpus)
    payloads = [payload for _, frames in _by_offset(corpus, order[:600]) for payload in frames]
    decoded = [pictures.decode(payload, loaders.SIZE) for payload in payloads[:600]]
    frames = samples * corpus.dataset[0].frame_count
    crops = (transforms.random_crop(pixels, loaders.SIZE, 0.5) for pixels in cycle(decoded))
    return {
        "reading": partial(_take, _by_offset(corpus, cycle(order)), samples),
        "decoding": partial(_take, map(pictures.decode, cycle(payloads)), frames),
        "reduced decoding": partial(
            _take, (pictures.decode(one, loaders.SIZE) for one in cycle(payloads)), frames
        ),
        "cropping": partial(_take, crops, frames),
    }
