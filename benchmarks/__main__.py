"""Run the benchmarks and print Markdown tables."""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch

from benchmarks import (
    agreement,
    captioning,
    chat,
    commands,
    conversion,
    data,
    exact,
    first_step,
    formulation,
    masked_image,
    mixing,
    packing,
    polygon,
    position,
    remote,
    rival,
    scale,
    startup,
    steadiness,
    touch_align,
    touch_loading,
    uploading,
    video_seg,
)
from benchmarks.corpus import Corpus, build_corpus, clips, photos
from benchmarks.launcher import launch
from benchmarks.timing import HEADER, SECONDS_HEADER, Comparison
from data_tools.util.parallel import available_cores


@dataclass
class Bench:
    """What one part of the benchmarks works with: a folder of its own, and the user's sources of pictures."""

    folder: Path
    tsv: Path | None
    jpegs: Path | None
    conversations: Path | None

    def clips(self) -> Corpus:
        return build_corpus(self.folder / "clips", 1000, clips(self.tsv))

    def photos(self, count: int) -> Corpus:
        return build_corpus(self.folder / "photos", count, photos(self.jpegs))

    def use_device(self) -> torch.device:
        """Return the device for a model, and give torch every core. Other parts run on one thread."""
        torch.set_num_threads(available_cores())
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _loading(bench: Bench) -> Iterator[str | Comparison]:
    for kind, corpus in (("clips", bench.clips()), ("photos", bench.photos(2000))):
        yield from data.loading(corpus, kind)
        yield from data.loading_in_workers(corpus, kind)
    yield data.large(bench.folder / "large", bench.jpegs)


def _trainer(bench: Bench) -> Iterator[str]:
    folder = bench.clips().folder
    launch("benchmarks.overhead", folder, 2)
    yield (folder / "overhead.txt").read_text()


def _checkpoints(bench: Bench) -> Iterator[str]:
    folder = bench.clips().folder
    yield f"\n{SECONDS_HEADER}"
    for stage in (2, 3):
        launch("benchmarks.saving", folder, 2, str(stage))
        yield (folder / "saving.txt").read_text()
        yield from conversion.exporting(folder / "large", stage, folder)
        yield from conversion.resharding(folder / "large", stage, folder)
        shutil.rmtree(folder / "large")
    yield position.compare().row()


def _agreement(bench: Bench) -> Iterator[str]:
    if torch.cuda.device_count() == 1:  # A lone GPU cannot run two ranks.
        return
    agreement.generate_data(bench.folder)
    for ranks in (1, 2):
        launch("benchmarks.agreement", bench.folder, ranks)
    yield from agreement.table(bench.folder)


PARTS: dict[str, Callable[[Bench], Iterable[str | Comparison]]] = {
    "reading": lambda bench: data.reading(bench.clips()),
    "loading": _loading,
    "touch-loading": lambda bench: touch_loading.measure(bench.folder),
    "packing": lambda bench: packing.speed(bench.folder, photos(bench.jpegs)),
    "remote": lambda bench: remote.measure(bench.photos(20_000)),
    "scaling": lambda bench: packing.scaling(bench.folder),
    "scale": lambda bench: scale.measure(bench.folder),
    "commands": lambda bench: commands.measure(bench.folder),
    "mixing": lambda bench: mixing.table(bench.folder),
    "trainer": _trainer,
    "exact": lambda bench: exact.measure(bench.folder),
    "step": lambda bench: formulation.training_step(bench.clips(), bench.folder, bench.use_device()),
    "captioning": lambda bench: captioning.measure(bench.folder, bench.use_device()),
    "masked-image": lambda bench: masked_image.measure(bench.folder, bench.use_device()),
    "touch-align": lambda bench: touch_align.measure(bench.folder, bench.use_device()),
    "video-seg": lambda bench: video_seg.measure(bench.folder, bench.use_device()),
    "polygon": lambda bench: polygon.measure(bench.folder, bench.use_device()),
    "checkpoints": _checkpoints,
    "agreement": _agreement,
    "rival": lambda bench: chain([f"\n{HEADER}"], rival.measure(bench.folder)),
    "chat": lambda bench: chat.measure(bench.folder, bench.conversations, bench.use_device()),
    "startup": lambda bench: startup.measure(bench.folder),
    "first-step": lambda bench: first_step.measure(bench.folder),
    "uploading": lambda bench: uploading.measure(bench.folder),
    "steadiness": lambda bench: steadiness.measure(bench.folder),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tsv", type=Path, help="take frames from this TSV of clips, and not generated ones")
    parser.add_argument("--photos", type=Path, help="take JPEGs from this folder, and not generated ones")
    parser.add_argument("--conversations", type=Path, help="JSON Lines of questions and answers, for chat")
    parser.add_argument(
        "--scratch", type=Path, help="a folder on the disk whose cold reads are to be measured"
    )
    options = parser.parse_args()
    print(HEADER)
    for part in (part for name, part in PARTS.items() if name in options.only):
        torch.set_num_threads(1)
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            for row in part(Bench(Path(folder), options.tsv, options.photos, options.conversations)):
                print(row if isinstance(row, str) else row.row(), flush=True)


if __name__ == "__main__":
    main()
