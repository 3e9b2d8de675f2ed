"""Memory and open files of a whole job over 2,000 steps, with everything on that could leak."""

import os
import re
import statistics
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.launcher import BIN, at_most, started
from data_tools.generators import generated
from data_tools.packing.writer import PackOptions, write_dataset

_SETTINGS = [
    "train={steps: 2000, global_batch: 4, micro_batch: 2}",
    "deepspeed=zero2",
    "data.workers=1",
    "checkpoint.every=50",
    "eval.every=100",
    "log.wandb=offline",
]
_WINDOWS = (range(200, 600), range(900, 1300), range(1600, 2000))


def measure(folder: Path) -> Iterator[str]:
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    data, run = folder / "steady", folder / "steady-run"
    write_dataset(generated("polygon", {"train": 1024, "val": 8}, 0), data, PackOptions(shard_records=8))
    keys = [*_SETTINGS, f"data.train={data / 'train'}", f"data.val={data / 'val'}", f"run.dir={run}"]
    samples = []
    with started([str(BIN / "ds-train"), "train", "polygon/tiny", *keys, f"--ranks={at_most(2)}"]) as job:
        for line in job.stdout or ():
            if found := re.match(r"step (\d+)/", line):
                with suppress(psutil.NoSuchProcess):
                    samples.append((int(found[1]), *_held_by(psutil.Process(job.pid))))
        if job.wait():
            sys.exit(line)
    yield f"\n| Median over steps | {' | '.join(f'{one.start:,}–{one.stop:,}' for one in _WINDOWS)} |"
    yield "|---" * (1 + len(_WINDOWS)) + "|"
    for column, name in enumerate(("Memory, MB", "Open files", "Threads"), 1):
        medians = (statistics.median(one[column] for one in samples if one[0] in steps) for steps in _WINDOWS)
        yield f"| {name} | {' | '.join(f'{value:,.0f}' for value in medians)} |"


def _held_by(job: psutil.Process) -> tuple[float, int, int]:
    """Pages that forked workers share are counted once."""
    processes = [job, *job.children(recursive=True)]
    memory = sum(one.memory_full_info().pss for one in processes)
    return memory / 1e6, sum(one.num_fds() for one in processes), sum(one.num_threads() for one in processes)
