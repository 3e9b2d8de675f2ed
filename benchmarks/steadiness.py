"""Watch a whole job's memory, open files and threads over 2,000 steps, to find leaks."""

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
    """Train with everything on that could leak, and tabulate what the job holds early, midway and late."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    data = folder / "steady"
    run = folder / "steady-run"
    write_dataset(generated("polygon", {"train": 1024, "val": 8}, 0), data, PackOptions(shard_records=8))
    keys = [*_SETTINGS, f"data.train={data / 'train'}", f"data.val={data / 'val'}", f"run.dir={run}"]
    samples = []
    with started([str(BIN / "ds-train"), "train", "polygon/tiny", *keys, f"--ranks={at_most(2)}"]) as job:
        for line in job.stdout or ():
            found = re.match(r"step (\d+)/", line)
            if found:
                with suppress(psutil.NoSuchProcess):
                    samples.append((int(found[1]), *_held_by(psutil.Process(job.pid))))
        if job.wait():
            sys.exit(line)
    yield f"\n| Median over steps | {' | '.join(f'{steps.start:,}–{steps.stop:,}' for steps in _WINDOWS)} |"
    yield "|---" * (1 + len(_WINDOWS)) + "|"
    for column, name in enumerate(("Memory, MB", "Open files", "Threads"), 1):
        medians = (statistics.median(row[column] for row in samples if row[0] in steps) for steps in _WINDOWS)
        yield f"| {name} | {' | '.join(f'{value:,.0f}' for value in medians)} |"


def _held_by(job: psutil.Process) -> tuple[float, int, int]:
    """Return the megabytes, open files and threads of a process and all its descendants.

    Pages that forked workers share are counted once.
    """
    processes = [job, *job.children(recursive=True)]
    memory = sum(process.memory_full_info().pss for process in processes)
    open_files = sum(process.num_fds() for process in processes)
    threads = sum(process.num_threads() for process in processes)
    return memory / 1e6, open_files, threads
