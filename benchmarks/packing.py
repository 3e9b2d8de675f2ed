"""Time packing against a ShardWriter loop, and see how packing, indexing and opening scale."""

import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import webdataset

from benchmarks.corpus import Pictures, generated
from benchmarks.timing import Comparison, race
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.sources import imagefolder
from data_tools.util.files import sync

_FILES = 12_000
_SHARD_BYTES = 128 << 20
_OPEN = "import sys; from data_tools.reader import Dataset; d = Dataset(sys.argv[1]); d[len(d) // 2].fields"
# A child's peak memory starts from its parent's, so a small process stands between.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def speed(folder: Path, pictures: Pictures) -> Iterator[Comparison]:
    """Compare packing a folder of pictures with a `webdataset.ShardWriter` loop."""
    source = folder / "files"
    out = folder / "packed"
    for number in range(_FILES):
        (source / f"class{number % 100}").mkdir(parents=True, exist_ok=True)
        (source / f"class{number % 100}" / f"{number}.jpg").write_bytes(pictures[number % len(pictures)][0])

    def clear() -> None:
        shutil.rmtree(out, ignore_errors=True)
        os.sync()

    def loop(*, is_durable: bool) -> None:
        out.mkdir()
        labels = {path.name: label for label, path in enumerate(sorted(source.iterdir()))}
        files = sorted(source.glob("*/*.jpg"))
        random.Random(0).shuffle(files)
        after = (lambda name: sync(Path(name))) if is_durable else None
        with webdataset.ShardWriter(f"{out}/%06d.tar", maxsize=_SHARD_BYTES, post=after, verbose=0) as writer:
            for key, path in enumerate(files):
                writer.write(
                    {"__key__": f"{key:09d}", "jpg": path.read_bytes(), "cls": labels[path.parent.name]}
                )

    rivals = {
        "ours": lambda: write_dataset(imagefolder.source(source), out, PackOptions(2, _SHARD_BYTES)),
        "loop": lambda: loop(is_durable=False),
        "durable": lambda: loop(is_durable=True),
    }
    times = race(rivals, 7, before=clear)
    yield Comparison("Packing on two cores", times["ours"], "`ShardWriter`", times["loop"], _FILES)
    yield Comparison(
        "… if the loop syncs its shards too", times["ours"], "`ShardWriter`", times["durable"], _FILES
    )
    shutil.rmtree(source)
    clear()


def sorted_table(folder: Path, samples: int, classes: int) -> Path:
    """Write a CSV table of small pictures, sorted by class, and return its path."""
    folder.mkdir(exist_ok=True)
    for number in range(10):
        (folder / f"{number}.jpg").write_bytes(generated((number,), (16, 16), 50))
    with (folder / "table.csv").open("w") as table:
        table.write("id,image,label\n")
        table.writelines(f"{row},{row % 10}.jpg,{row * classes // samples}\n" for row in range(samples))
    return folder / "table.csv"


def scaling(folder: Path) -> Iterator[str]:
    """Measure the time and peak memory of whole commands, at 10⁵ and at 10⁶ samples."""
    shard = str(Path(sys.executable).with_name("ds-shard"))
    work = folder / "scaling"
    commands = {
        "`pack table`": [shard, "pack", "table", f"{work}/table.csv", f"{work}/packed", "--workers=2"],
        "`index`": [shard, "index", f"{work}/packed", f"{work}/adopted", "--workers=2"],
        "Opening": [sys.executable, "-c", _OPEN, f"{work}/adopted"],
    }
    costs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    for samples in (10**5, 10**6):
        sorted_table(work, samples, 1000)
        for name, command in commands.items():
            start = time.perf_counter()
            peak = subprocess.run(
                [sys.executable, "-c", _MEASURE, *command], stdout=subprocess.PIPE, check=True
            )
            costs[name].append((time.perf_counter() - start, int(peak.stdout) / 1024))
        shutil.rmtree(work)
    yield "\n| | Time at 10⁵ | At 10⁶ | Ratio | Peak memory at 10⁵ | At 10⁶ |\n|---|---|---|---|---|---|"
    for name, ((short, small), (long, large)) in costs.items():
        times = f"{short:.3g} s | {long:.3g} s | {long / short:.1f}×"
        yield f"| {name} | {times} | {small:.0f} MiB | {large:.0f} MiB |"
