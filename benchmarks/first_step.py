"""Time `ds-train train` from its start to its first message and its first step, against a bare script."""

import shutil
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benchmarks.launcher import BIN, started
from benchmarks.timing import SECONDS_HEADER, Comparison
from data_tools.generators import conversations, labelled_shapes, moving_shapes
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.util.parallel import available_cores
from ds_train.distributed.launch import free_port

_ROUNDS = 5
_RECIPES = {
    "chat/tiny": conversations,
    "video-text/tiny": moving_shapes,
    "masked-image/tiny": labelled_shapes,
}
_TUNED = "bare script, tuned"
_PLAIN = "bare script"


class Start(NamedTuple):
    """The seconds until a command's first line and its first step, and its processes' CPU time by then."""

    first_line: float
    first_step: float
    cpu: float


def time_start(command: list[str]) -> Start:
    """Run a command until it prints its first step."""
    began = time.perf_counter()
    lines = []
    with started(command) as process:
        for line in process.stdout or ():
            lines.append((time.perf_counter() - began, line))
            if line.startswith("step 1/"):
                return Start(lines[0][0], lines[-1][0], _cpu_seconds(psutil.Process(process.pid)))
    sys.exit("".join(line for _, line in lines))


def _cpu_seconds(root: psutil.Process) -> float:
    seconds = 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])  # Its own, and that of children that have ended.
    return seconds


def bare_command(*arguments: str) -> list[str]:
    """Return the bare script's command, which does without a launcher."""
    rank = ["RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
    return ["env", *rank, sys.executable, str(Path(__file__).with_name("bare_step.py")), *arguments]


def train_command(recipe: str, folder: Path) -> list[str]:
    """Return the command that trains a recipe as it is, on one rank."""
    keys = [f"data.train={folder / recipe}", f"run.dir={folder / 'run'}"]
    one_rank = ["--ranks", "1"] if torch.cuda.device_count() > 1 else []
    return [str(BIN / "ds-train"), "train", recipe, *keys, *one_rank]


def measure(folder: Path, rounds: int = _ROUNDS) -> Iterator[str | Comparison]:
    """Start each command in turn, in every round. A first round, which fills the caches, does not count."""
    for recipe, generator in _RECIPES.items():
        write_dataset(generator.source("train", 256, 0), folder / recipe, PackOptions())
    starts: dict[str, list[Start]] = defaultdict(list)
    for turn in range(1 + rounds):
        commands = {_TUNED: bare_command("tuned"), _PLAIN: bare_command()}
        commands |= {recipe: train_command(recipe, folder) for recipe in _RECIPES}
        for name in reversed(commands) if turn % 2 else commands:
            shutil.rmtree(folder / "run", ignore_errors=True)
            start = time_start(commands[name])
            if turn:
                starts[name].append(start)

    yield f"\n{SECONDS_HEADER}"
    for label, figure in (("Time to the first step", "first_step"), ("CPU time", "cpu")):
        seconds = {name: [getattr(start, figure) for start in each] for name, each in starts.items()}
        for baseline in (_TUNED, _PLAIN):
            for recipe in _RECIPES:
                name = f"{label}, {recipe}"
                yield Comparison(name, seconds[recipe], baseline, seconds[baseline], None, is_cost=True)
    first_lines = [start.first_line for recipe in _RECIPES for start in starts[recipe]]
    yield f"\nThe first line came after {statistics.median(first_lines):.2f} s, on {available_cores()} cores."
