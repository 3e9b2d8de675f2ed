"""The same clips as a TSV with its line index, and as shards."""

import base64
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from data_tools.reader import Dataset
from data_tools.sources.tsv import open_tsv
from data_tools.writer import PackOptions, write_dataset

FRAMES = 4


@dataclass
class Corpus:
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


def build_corpus(folder: Path, samples: int, source: Path | None) -> Corpus:
    """Repeats the last four frames of each row of `source`, or generated 320×240 frames."""
    if source:
        with source.open("rb") as file:
            clips = [
                line.rstrip().split(b"\t")[-FRAMES:] for line, _ in zip(file, range(samples), strict=False)
            ]
    else:
        clips = [[_generated_frame(clip, frame) for frame in range(FRAMES)] for clip in range(10)]
    tsv, offsets = folder / "clips.tsv", []
    with tsv.open("wb") as out:
        for row in range(samples):
            offsets.append(out.tell())
            out.write(b"\t".join([str(row).encode(), *clips[row % len(clips)]]) + b"\n")
    captions = {
        str(row): [f"a person is talking about thing number {row} in a room"] for row in range(samples)
    }
    (folder / "captions.json").write_text(json.dumps({"train": captions}))
    (folder / "shards").mkdir()
    with open_tsv([tsv], folder, captions=folder / "captions.json") as records:
        write_dataset(records, folder / "shards", PackOptions())
    return Corpus(tsv, offsets, captions, Dataset(folder / "shards"))


def _generated_frame(clip: int, frame: int) -> bytes:
    blotches = np.random.default_rng((clip, frame)).integers(0, 256, (18, 24, 3), np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(blotches).resize((320, 240), Image.Resampling.BICUBIC).save(encoded, "JPEG", quality=70)
    return base64.b64encode(encoded.getvalue())
