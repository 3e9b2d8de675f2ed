"""Load endless shuffled batches of the same pictures, with our loader and with each rival.

Each rival is used as its own documentation shows.
"""

import base64
import io
import json
import random
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from benchmarks.corpus import Corpus
from data_tools.media import pictures
from data_tools.reader import Dataset, Sample
from ds_train.config import Recipe
from ds_train.data import transforms
from ds_train.data.forking import keep_freed_memory
from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.task import Batcher

BATCH = 8
SIZE = 224
_SHUFFLE_BUFFER = 1000
_MEAN, _STD = (
    torch.tensor(values)[:, None, None] for values in (transforms.IMAGENET_MEAN, transforms.IMAGENET_STD)
)

Transform = Callable[[bytes], torch.Tensor]
Batches = Iterator[torch.Tensor]


class Example(NamedTuple):
    caption: str
    frames: list[torch.Tensor]


def usual_transform(payload: bytes) -> torch.Tensor:
    """Do with Pillow what torchvision's Resize, RandomCrop, ToTensor and Normalize do, to [3, SIZE, SIZE]."""
    image = Image.open(io.BytesIO(payload)).convert("RGB")
    width, height = (SIZE * length // min(image.size) for length in image.size)
    left, top = random.randint(0, width - SIZE), random.randint(0, height - SIZE)
    image = image.resize((width, height), Image.Resampling.BILINEAR).crop(
        (left, top, left + SIZE, top + SIZE)
    )
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)
    return pixels.sub_(_MEAN).div_(_STD)


def our_transform(payload: bytes) -> torch.Tensor:
    """Decode and crop as ds-train does, to uint8 [SIZE, SIZE, 3]."""
    return transforms.random_crop(pictures.decode(payload, SIZE), SIZE, random.random())


def stack(examples: list[Any], stacking: Callable[[Any], torch.Tensor] = default_collate) -> torch.Tensor:
    """Stack the examples' frames as [batch, frames, ...]. In a worker, the default saves a copy."""
    frames = [frame for example in examples for frame in example.frames]
    return stacking(frames).unflatten(0, (len(examples), -1))


class Cropper(Batcher):
    """The part of an engine that the loader calls. Like the rivals, it neither tokenises nor masks.

    Args:
        short_side: What to pass to `Sample.pictures`. None decodes every picture at its full size.
    """

    def __init__(self, short_side: int | None = SIZE) -> None:
        self._short_side = short_side

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Any) -> Example:
        frames = sample.pictures(range(sample.frame_count), self._short_side)
        return Example(
            sample.fields["caption"], [transforms.random_crop(frame, SIZE, rng.random()) for frame in frames]
        )

    def collate(self, examples: list[Example], rng: np.random.Generator, context: Any) -> dict[str, Any]:
        return {"frames": stack(examples, torch.stack)}


def mixture_of(dataset: Dataset, ranks: int = 1, workers: int = 0, epochs: int = 1) -> Mixture:
    """Make a mixture of one dataset, with one micro-batch for each rank and step."""
    train = {"epochs": epochs, "global_batch": BATCH * ranks, "micro_batch": BATCH}
    data = {"train": {"data": str(dataset.path)}, "workers": workers}
    recipe = {"task": "none", "data": data, "train": train, "optim": {"lr": 1}, "run": {"dir": "."}}
    return Mixture(Recipe.model_validate(recipe), {"data": dataset})


def ours(mixture: Mixture, ranks: Ranks | None = None, short_side: int | None = SIZE) -> Batches:
    """Yield batches of frames from the trainer's own loader."""
    engine = Cropper(short_side)
    for (part,) in training_batches(engine, mixture, range(1, mixture.total_steps + 1), ranks or Ranks()):
        yield part.batch["frames"]


def _endless(loader: DataLoader[Any]) -> Batches:
    return chain.from_iterable(repeat(loader))


class Tsv(torch.utils.data.Dataset[Any]):
    """A map-style dataset that seeks to each row of a TSV by its line index."""

    def __init__(self, corpus: Corpus, transform: Callable[[bytes], Any]) -> None:
        # A large buffer saves it many small reads per row.
        self._corpus = corpus
        self._transform = transform
        self._file = corpus.tsv.open("rb", buffering=1 << 16)

    def __len__(self) -> int:
        return len(self._corpus.offsets)

    def __getitem__(self, row: int) -> Example:
        self._file.seek(self._corpus.offsets[row])
        name, *frames = self._file.readline().rstrip().split(b"\t")
        return Example(
            self._corpus.captions[name.decode()][0],
            [self._transform(base64.b64decode(frame)) for frame in frames],
        )


def _workers(count: int) -> dict[str, Any]:
    """Return DataLoader's settings for this many workers, which get the allocator settings that ours have."""
    return {
        "num_workers": count,
        "persistent_workers": count > 0,
        "worker_init_fn": lambda _: keep_freed_memory(),
    }


def _tsv(corpus: Corpus, transform: Transform, workers: int) -> Batches:
    return _endless(
        DataLoader(Tsv(corpus, transform), BATCH, shuffle=True, collate_fn=stack, **_workers(workers))
    )


def _from_members(members: dict[str, Any], transform: Transform) -> Example:
    caption = json.loads(members["json"])["annotations"][0]["caption"]
    return Example(
        caption, [transform(payload) for name, payload in members.items() if name.endswith(".jpg")]
    )


def _webdataset(corpus: Corpus, transform: Transform, workers: int) -> Batches:
    samples = webdataset.WebDataset(corpus.shards, resampled=True, shardshuffle=False).shuffle(
        _SHUFFLE_BUFFER
    )
    batches = samples.map(lambda members: _from_members(members, transform)).batched(BATCH, stack)
    return iter(DataLoader(batches, None, **_workers(workers)) if workers else batches)


def _streaming(corpus: Corpus, transform: Transform, workers: int) -> Batches:
    """Convert the corpus to MDS, and load it with mosaicml-streaming."""
    from streaming import MDSWriter, StreamingDataset

    folder, names = corpus.folder / f"mds-{transform.__name__}-{workers}", corpus.dataset[0].frames
    with MDSWriter(out=str(folder), columns={"caption": "str", **dict.fromkeys(names, "bytes")}) as writer:
        for sample in corpus.dataset.samples(range(len(corpus.dataset))):
            writer.write(
                {"caption": sample.fields["caption"], **dict(zip(names, sample.read(names), strict=True))}
            )

    class Pictures(StreamingDataset):
        def __getitem__(self, row: int) -> Example:
            found = super().__getitem__(row)
            return Example(found["caption"], [transform(found[name]) for name in names])

    return _endless(
        DataLoader(
            Pictures(local=str(folder), shuffle=True, batch_size=BATCH),
            BATCH,
            collate_fn=stack,
            **_workers(workers),
        )
    )


def _energon(corpus: Corpus, transform: Transform, workers: int) -> Batches:
    """Prepare the corpus's tars for megatron-energon, and load them with it."""
    from megatron import energon

    folder = corpus.folder / f"energon-{transform.__name__}-{workers}"
    folder.mkdir()
    names = [shard.name for shard in corpus.dataset.manifest.shards]
    for name, shard in zip(names, corpus.shards, strict=True):
        (folder / name).hardlink_to(shard)
    energon.BaseWebdatasetFactory.prepare_dataset(
        folder, names, split_parts_ratio=[("train", 1.0)], workers=1
    )
    (folder / ".nv-meta" / "dataset.yaml").write_text(
        "__module__: megatron.energon\n__class__: CrudeWebdataset\n"
    )

    def cook(members: dict[str, Any]) -> Any:
        return energon.TextSample(**energon.basic_sample_keys(members), text=members)

    class Encoder(energon.TaskEncoder):
        cookers, decoder = (energon.Cooker(energon.stateless(cook)),), None

        @energon.stateless
        def encode_sample(self, sample: Any) -> Any:
            return _from_members(sample.text, transform)

        def batch(self, samples: list[Example]) -> dict[str, Any]:
            return {"frames": stack(samples)}

    dataset = energon.get_train_dataset(
        folder,
        batch_size=BATCH,
        shuffle_buffer_size=100,
        max_samples_per_sequence=100,
        task_encoder=Encoder(),
        worker_config=energon.WorkerConfig.default_worker_config(workers),
    )
    return (batch["frames"] for batch in energon.get_loader(dataset))


def rivals() -> dict[str, Callable[[Corpus, Transform, int], Batches]]:
    """Return each rival's loader, which takes a number of workers, by name.

    The two that are optional take part where they are installed.
    """
    peers = {"mosaicml-streaming": ("streaming", _streaming), "megatron-energon": ("megatron", _energon)}
    installed = {name: loader for name, (module, loader) in peers.items() if find_spec(module)}
    return {"TSV": _tsv, "webdataset": _webdataset, **installed}
