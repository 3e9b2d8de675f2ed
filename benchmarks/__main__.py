"""Run the benchmarks and print Markdown tables."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import (
    agreement,
    conversion,
    data,
    formulation,
    masked_image,
    mixing,
    packing,
    polygon,
    position,
    remote,
    rival,
    steadiness,
    touch_align,
    touch_loading,
    video_seg,
)
from benchmarks.corpus import build_corpus, clips, photos
from benchmarks.launcher import launch
from benchmarks.timing import HEADER, SECONDS_HEADER, Comparison
from data_tools.parallel import available_cores

PARTS = (
    "reading",
    "loading",
    "packing",
    "remote",
    "scaling",
    "mixing",
    "trainer",
    "step",
    "masked-image",
    "touch-loading",
    "touch-align",
    "video-seg",
    "polygon",
    "checkpoints",
    "agreement",
    "rival",
    "steadiness",
)


def measure(parts: list[str], folder: Path, tsv: Path | None, jpegs: Path | None) -> Iterator[str]:
    corpus = build_corpus(folder / "clips", 1000, clips(tsv))
    torch.set_num_threads(1)
    if "reading" in parts:
        yield from map(Comparison.row, data.reading(corpus))
    if "loading" in parts:
        yield from data.loading(corpus, "clips")
        yield from data.loading(build_corpus(folder / "photos", 2000, photos(jpegs)), "photos")
    if "touch-loading" in parts:
        yield from touch_loading.measure(folder)
    if "packing" in parts:
        yield from map(Comparison.row, packing.speed(folder, photos(jpegs)))
    if "remote" in parts:
        yield from remote.measure(build_corpus(folder / "store", 20_000, photos(jpegs)))
    if "scaling" in parts:
        yield from packing.scaling(folder)
    if "mixing" in parts:
        yield from mixing.table(folder)
    if "trainer" in parts:
        launch("benchmarks.overhead", folder, 2)
        yield (folder / "overhead.txt").read_text()
    torch.set_num_threads(available_cores())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if "step" in parts:
        yield from map(Comparison.row, formulation.training_step(corpus, folder, device))
    if "masked-image" in parts:
        yield from masked_image.measure(folder, device)
    if "touch-align" in parts:
        yield from touch_align.measure(folder, device)
    if "video-seg" in parts:
        yield from video_seg.measure(folder, device)
    if "polygon" in parts:
        yield from polygon.measure(folder, device)
    if "checkpoints" in parts:
        yield f"\n{SECONDS_HEADER}"
        for stage in (2, 3):
            launch("benchmarks.saving", folder, 2, str(stage))
            yield (folder / "saving.txt").read_text()
            yield from conversion.exporting(folder / "large", stage, folder)
            yield from conversion.resharding(folder / "large", stage, folder)
            shutil.rmtree(folder / "large")
        yield position.compare().row()
    if "agreement" in parts and torch.cuda.device_count() != 1:  # It needs two ranks.
        agreement.generate_data(folder)
        for ranks in (1, 2):
            launch("benchmarks.agreement", folder, ranks)
        yield from agreement.table(folder)
    if "rival" in parts:
        yield f"\n{HEADER}"
        yield from rival.measure(folder)
    if "steadiness" in parts:
        yield from steadiness.measure(folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tsv", type=Path, help="take frames from this TSV of clips, and not generated ones")
    parser.add_argument("--photos", type=Path, help="take JPEGs from this folder, and not generated ones")
    parser.add_argument(
        "--scratch", type=Path, help="a folder on the disk whose cold reads are to be measured"
    )
    options = parser.parse_args()
    print(HEADER)
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        for row in measure(options.only, Path(folder), options.tsv, options.photos):
            print(row, flush=True)


if __name__ == "__main__":
    main()
