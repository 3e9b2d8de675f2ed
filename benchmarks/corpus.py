"""Write the same pictures as a TSV with its line index and as shards, for the loading benchmarks."""

import base64
import io
import json
import os
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from data_tools.sources import tsv as tsv_layout

FRAMES = 4
_TILE = (464, 348)

# The encoded frames of each sample.
Pictures = list[list[bytes]]


@dataclass
class Corpus:
    """One set of samples in both forms: a TSV with its offsets and captions, and a packed dataset."""

    folder: Path
    tsv: Path
    offsets: list[int]
    captions: dict[str, list[str]]
    dataset: Dataset

    @property
    def shards(self) -> list[str]:
        return [str(self.dataset.path / shard.name) for shard in self.dataset.manifest.shards]

    def evict(self) -> None:
        """Drop these files from the page cache."""
        for path in (str(self.tsv), *self.shards):
            with Path(path).open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def clips(source: Path | None) -> Pictures:
    """Take the last four frames of each row of a TSV, or generate 320×240 frames if there is none."""
    if not source:
        return [[generated((clip, frame), (320, 240), 70) for frame in range(FRAMES)] for clip in range(10)]
    with source.open("rb") as file:
        return [list(map(base64.b64decode, line.split(b"\t")[-FRAMES:])) for line in islice(file, 1000)]


def photos(source: Path | None) -> Pictures:
    """Read the JPEGs under a folder, or generate some of ImageNet's usual size if there is none."""
    if not source:
        return [[generated((number,), (500, 375), 96)] for number in range(50)]
    found = (path for path in source.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    return [[path.read_bytes()] for path in sorted(islice(found, 1000))]


def large_photos(source: Path | None) -> Pictures:
    """Return JPEGs of 4 megapixels, each tiled from 25 photos so that it has a photo's fine detail."""
    tiles = cycle(Image.open(io.BytesIO(payload)) for (payload,) in photos(source)[:50])
    mosaics = []
    for _ in range(4):
        mosaic = Image.new("RGB", (5 * _TILE[0], 5 * _TILE[1]))
        for across, down in product(range(5), repeat=2):
            mosaic.paste(ImageOps.fit(next(tiles), _TILE), (across * _TILE[0], down * _TILE[1]))
        encoded = io.BytesIO()
        mosaic.save(encoded, "JPEG", quality=90)
        mosaics.append([encoded.getvalue()])
    return mosaics


def generated(seed: tuple[int, ...], size: tuple[int, int], quality: int) -> bytes:
    """Return a JPEG of random smooth blotches."""
    blotches = np.random.default_rng(seed).integers(
        0, 256, (size[1] // 13 + 1, size[0] // 13 + 1, 3), np.uint8
    )
    encoded = io.BytesIO()
    Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC).save(encoded, "JPEG", quality=quality)
    return encoded.getvalue()


def build_corpus(folder: Path, samples: int, pictures: Pictures) -> Corpus:
    """Write `samples` samples in both forms, repeating the pictures as often as that takes."""
    folder.mkdir()
    tsv = folder / "pictures.tsv"
    offsets = []
    with tsv.open("wb") as out:
        for row in range(samples):
            offsets.append(out.tell())
            out.write(
                b"\t".join([b"%d" % row, *map(base64.b64encode, pictures[row % len(pictures)])]) + b"\n"
            )
    captions = {
        str(row): [f"a person is talking about thing number {row} in a room"] for row in range(samples)
    }
    (folder / "captions.json").write_text(json.dumps({"train": captions}))
    write_dataset(tsv_layout.source([tsv], folder / "captions.json"), folder / "shards", PackOptions())
    return Corpus(folder, tsv, offsets, captions, Dataset(folder / "shards"))
