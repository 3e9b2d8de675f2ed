"""Reading and loading on one core, against TSV with a line index and against stock webdataset."""

import base64
import io
import json
import random
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image

from benchmarks.corpus import FRAMES, Corpus
from benchmarks.timing import Comparison, race
from ds_train.data import transforms
from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.recipe import load_recipe
from ds_train.runtime.ranks import Ranks

Clips = Iterator[tuple[str, list[Any]]]
_BATCH, _STEPS, _SIZE = 8, 25, 224
_MEAN, _STD = (
    torch.tensor(values)[:, None, None] for values in (transforms.IMAGENET_MEAN, transforms.IMAGENET_STD)
)


def from_tsv(corpus: Corpus, order: Iterable[int]) -> Clips:
    # A large buffer saves the baseline many small reads per row.
    with corpus.tsv.open("rb", buffering=1 << 16) as file:
        for row in order:
            file.seek(corpus.offsets[row])
            name, *frames = file.readline().rstrip().split(b"\t")
            yield corpus.captions[name.decode()][0], [base64.b64decode(frame) for frame in frames]


def from_webdataset(corpus: Corpus) -> Clips:
    for sample in webdataset.WebDataset(corpus.shards, shardshuffle=False):
        caption = json.loads(sample["json"])["annotations"][0]["caption"]
        yield caption, [sample[f"frame{at:03d}.jpg"] for at in range(FRAMES)]


def by_offset(corpus: Corpus, order: Iterable[int]) -> Clips:
    for row in order:
        sample = corpus.dataset[row]
        yield sample.fields["caption"], sample.read(sample.frames)


def _drain(items: Iterable[Any]) -> None:
    deque(items, maxlen=0)


def reading(corpus: Corpus) -> Iterator[Comparison]:
    samples = len(corpus.dataset)
    order = random.Random(0).sample(range(samples), samples)
    rivals = {
        "ours": lambda: _drain(by_offset(corpus, order)),
        "TSV": lambda: _drain(from_tsv(corpus, order)),
    }
    warm, cold = race(rivals, 15), race(rivals, 5, before=corpus.evict)
    yield Comparison("Reading, from the page cache", warm["ours"], "TSV", warm["TSV"], samples, "10×")
    yield Comparison("Reading, cold", cold["ours"], "TSV", cold["TSV"], samples)


def usual_transform(payload: bytes) -> torch.Tensor:
    """What torchvision's Resize, RandomCrop, ToTensor and Normalize do to a PIL image."""
    image = Image.open(io.BytesIO(payload)).convert("RGB")
    width, height = (_SIZE * length // min(image.size) for length in image.size)
    left, top = random.randint(0, width - _SIZE), random.randint(0, height - _SIZE)
    image = image.resize((width, height), Image.Resampling.BILINEAR).crop(
        (left, top, left + _SIZE, top + _SIZE)
    )
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)
    return pixels.sub_(_MEAN).div_(_STD)


def _usual_batches(clips: Clips) -> Iterator[torch.Tensor]:
    for _ in range(_STEPS):
        yield torch.stack(
            [torch.stack([usual_transform(frame) for frame in frames]) for _, frames in islice(clips, _BATCH)]
        )


def loading(corpus: Corpus, folder: Path) -> Iterator[Comparison]:
    """Ours is the trainer's whole loader, which also orders, tokenises and masks. The baselines do not."""
    batches = [
        f"train.global_batch={_BATCH}",
        f"train.micro_batch={_BATCH}",
        f"data.train={corpus.dataset.path}",
    ]
    recipe: Any = load_recipe("video-text/base", [*batches, "model.text.pretrained=null", "data.workers=0"])
    VideoTextEngine.write_assets(recipe, [corpus.dataset], folder, None)
    engine, mixture = (
        VideoTextEngine(recipe, folder),
        Mixture(recipe, dict.fromkeys(recipe.data.train, corpus.dataset)),
    )
    samples = _BATCH * _STEPS
    order = random.Random(0).sample(range(len(corpus.dataset)), samples)

    def ours() -> Iterator[torch.Tensor]:
        return (
            part.batch["frames"]
            for (part,) in training_batches(engine, mixture, range(1, _STEPS + 1), Ranks())
        )

    rivals = {
        "ours": lambda: _drain(ours()),
        "normalised": lambda: _drain(map(transforms.normalize, ours())),
        "TSV": lambda: _drain(_usual_batches(from_tsv(corpus, order))),
        "webdataset": lambda: _drain(_usual_batches(from_webdataset(corpus))),
        "decoding": lambda: _drain(
            transforms.decode(frame) for _, clip in by_offset(corpus, order) for frame in clip
        ),
    }
    times = race(rivals, 7)
    best = min(("TSV", "webdataset"), key=lambda name: statistics.median(times[name]))
    yield Comparison("Loading to 224² uint8 batches", times["ours"], best, times[best], samples, "2×")
    yield Comparison("The same, normalised on that core too", times["normalised"], best, times[best], samples)
    yield Comparison(
        "The same as a share of the limit", times["ours"], "JPEG decoding alone", times["decoding"], samples
    )
