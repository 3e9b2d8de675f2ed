"""Measure how time and memory grow with a dataset, from ten million samples to a hundred million.

The datasets are in img2dataset's layout. Their index is real and whole, and their tars and Parquet tables are
hard links to one of each, so that a hundred million samples take 9 GB and not a terabyte.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpus import generated
from benchmarks.store import Store
from data_tools.adopt.index_tars import adopt
from data_tools.packing.assembly import Assembly
from data_tools.packing.contents import contents_of_rows
from data_tools.packing.output import open_output
from data_tools.packing.shard_writer import tar_header
from data_tools.packing.skips import Budget
from data_tools.reader import Dataset

SHARD_SAMPLES = 10_000
_LATENCY = 0.03
_WORKERS = 2
_SHARD = [sys.executable, "-c", "from data_tools.cli.main import main; main()"]
_CHECK_INDEX = (
    "import sys; from data_tools.reader import Dataset; from data_tools.inspect.verify import index_problem; "
    f"sys.exit(index_problem(Dataset(sys.argv[1]), {_WORKERS}))"
)
# A child's peak memory starts from its parent's, so a small process stands between.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "use = resource.getrusage(resource.RUSAGE_CHILDREN); print(use.ru_utime + use.ru_stime, use.ru_maxrss)"
)


class Cost(NamedTuple):
    """What a command took. Its CPU time includes its workers', and its memory is the largest process's."""

    seconds: float
    cpu_seconds: float
    mebibytes: float


def _write_first_shard(folder: Path) -> None:
    """Write one tar of small photos with their captions and JSON, and its Parquet table."""
    keys = [f"{number:09d}" for number in range(SHARD_SAMPLES)]
    scores = np.random.default_rng(0).random(SHARD_SAMPLES)
    pq.write_table(pa.table({"key": keys, "similarity": scores}), folder / "000000.parquet")
    photos = [generated((number,), (64, 48), 90) for number in range(10)]
    with (folder / "000000.tar").open("wb") as tar:
        for number, key in enumerate(keys):
            fields = json.dumps({"key": key, "quality": scores[number]}).encode()
            for name, payload in (("jpg", photos[number % 10]), ("json", fields), ("txt", b"a photo")):
                padding = bytes(-len(payload) % tarfile.BLOCKSIZE)
                tar.write(tar_header(f"{key}.{name}", len(payload)) + payload + padding)
        tar.write(bytes(2 * tarfile.BLOCKSIZE))


def build(folder: Path, samples: int) -> Path:
    """Write a dataset of this many samples under `folder`, and return where it is."""
    tars = folder / "tars"
    tars.mkdir(parents=True)
    _write_first_shard(tars)
    adopt([tars / "000000.tar"], folder / "first")
    first = Dataset(folder / "first")
    manifest = first.manifest
    everything = np.ones(SHARD_SAMPLES, bool)
    fields = Counter(manifest.fields)
    contents = contents_of_rows(
        first.index.of_shard(0), everything, manifest.members, first.groups, manifest.shards[0], fields
    )
    with open_output(folder / "dataset", overwrite=False, borrows_shards=True) as output:
        assembly = Assembly(output, Budget(0))
        assembly.manifest.mapping = manifest.mapping
        for number in range(samples // SHARD_SAMPLES):
            for ending in ("tar", "parquet") if number else ():
                (tars / f"{number:06d}.{ending}").hardlink_to(tars / f"000000.{ending}")
            file = replace(contents.file, name=f"../tars/{number:06d}.tar")
            assembly.add(replace(deepcopy(contents), file=file))
        output.publish(assembly.finish())
    return folder / "dataset"


def _cost(command: Sequence[object]) -> Cost:
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", _MEASURE, *map(str, command)])
    cpu_seconds, kibibytes = map(float, printed.split())
    return Cost(time.perf_counter() - start, cpu_seconds, kibibytes / 1024)


def _costs(folder: Path, samples: int, *, reads_tars: bool) -> Iterator[tuple[str, Cost]]:
    """Build a dataset, yield the cost of each command on it, and delete it."""
    dataset = build(folder, samples)
    subset = [*_SHARD, "subset", dataset, folder / "subset", "--overwrite", f"--workers={_WORKERS}"]
    if reads_tars:
        yield (
            "`subset` by a JSON field, at a hundredth of the size",
            _cost([*subset, "--where=quality > 0.7"]),
        )
    else:
        yield "`info`", _cost([*_SHARD, "info", dataset])
        yield "The check of the index", _cost([sys.executable, "-c", _CHECK_INDEX, dataset])
        yield "`subset` by a Parquet column, keeping 30%", _cost([*subset, "--where=similarity > 0.7"])
        with Store(folder, _LATENCY).running() as store:
            rank = [sys.executable, "-m", "benchmarks.scale_rank", f"{store.url}/dataset", str(time.time())]
            environment = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache")}
            cost = Cost(*json.loads(subprocess.check_output(rank, env=environment).splitlines()[-1]))
        yield "A rank's first batch, 30 ms away", cost
    shutil.rmtree(folder)


def measure(folder: Path, small: int = 10**7) -> Iterator[str]:
    """Tabulate each command's cost at `small` samples, and at ten times as many."""
    costs: dict[str, list[Cost]] = {}
    for samples in (small, 10 * small):
        for name, cost in (
            *_costs(folder / "scale", samples, reads_tars=False),
            *_costs(folder / "scale", samples // 100, reads_tars=True),
        ):
            costs.setdefault(name, []).append(cost)
    yield f"\n| {small:,} and {10 * small:,} samples | Seconds | CPU seconds | Ratio of those | Peak MiB |"
    yield "|---|---|---|---|---|"
    for name, (few, many) in costs.items():
        times = f"{few.seconds:.1f}, {many.seconds:.1f} | {few.cpu_seconds:.1f}, {many.cpu_seconds:.1f}"
        ratio = many.cpu_seconds / few.cpu_seconds
        yield f"| {name} | {times} | {ratio:.1f}× | {few.mebibytes:.0f}, {many.mebibytes:.0f} |"
