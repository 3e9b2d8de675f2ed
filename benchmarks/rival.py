"""Time the example against the transformers Trainer with DeepSpeed, as whole commands."""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.launcher import ROOT, started, under_deepspeed
from benchmarks.timing import Comparison
from data_tools.generators import labelled_shapes
from data_tools.packing.writer import PackOptions, write_dataset
from ds_train.checkpoint.saved import checkpoint_name
from ds_train.recipe.loading import load_recipe

_EXAMPLE = ROOT / "examples" / "classify.yaml"
# One epoch, with a checkpoint at each tenth.
_STEPS = 100
_ROUNDS = 2
_RESUMED_AT = (10, 50, 90)


class Timing(NamedTuple):
    """Seconds from a command's launch to its first step, its last step and its end."""

    first_step: float
    last_step: float
    end: float


def _timed(command: list[str], *, only_first_step: bool = False) -> Timing:
    """Run a command, and time it by the lines that it prints for its steps."""
    start = time.perf_counter()
    steps = []
    lines = []
    with started(command) as process:
        for line in process.stdout or ():
            lines.append(line)
            if re.match(r"step \d+/", line):
                steps.append(time.perf_counter() - start)
                if only_first_step:
                    return Timing(*steps * 3)
        if process.wait():
            sys.exit("".join(lines[-60:]))
    return Timing(steps[0], steps[-1], time.perf_counter() - start)


def _command(who: str, data: Path, run: Path, checkpoint: Path | None = None) -> list[str]:
    """Return the command of one side.

    Args:
        who: `ours`, or a form of the Trainer: `indexed`, `streamed`, or `tuned` for huge pages.
    """
    keys = [f"data.train={data}", f"run.dir={run}", f"train.steps={_STEPS}", "checkpoint.every=10"]
    if who == "ours":
        return under_deepspeed(2, "ds_train", "train", _EXAMPLE, *keys, "checkpoint.keep=10")
    # ds-train turns huge pages on where there is no GPU.
    pages = ["env", f"THP_MEM_ALLOC_ENABLE={int(who == 'tuned')}"]
    reader = "streamed" if who == "streamed" else "indexed"
    return [
        *pages,
        *under_deepspeed(2, "benchmarks.rival_program", reader, checkpoint or "-", _EXAMPLE, *keys),
    ]


def measure(folder: Path) -> Iterator[str]:
    """Compare whole runs, and then how long each side takes to resume."""
    data = folder / "rival" / "train"
    batch = load_recipe(_EXAMPLE).train.global_batch
    write_dataset(labelled_shapes.source("train", _STEPS * batch, 0), data, PackOptions())
    timings: dict[str, list[Timing]] = {"indexed": [], "ours": [], "tuned": []}
    for turn in range(_ROUNDS):
        for who in sorted(timings, reverse=bool(turn % 2)):
            shutil.rmtree(data.with_name(who), ignore_errors=True)
            timings[who].append(_timed(_command(who, data, data.with_name(who))))
    theirs, ours, tuned = ([timing.end for timing in rounds] for rounds in timings.values())
    samples = _STEPS * batch
    yield Comparison(
        "The whole command, with huge pages on both sides", ours, "Trainer", tuned, samples
    ).row()
    yield Comparison("… with the Trainer's default pages", ours, "Trainer", theirs, samples).row()
    theirs, ours, _ = (
        [timing.last_step - timing.first_step for timing in rounds] for rounds in timings.values()
    )
    yield Comparison(
        "… and only from the first step to the last", ours, "Trainer", theirs, samples - batch
    ).row()

    yield f"\n| Seconds to the first step, resuming at | {' | '.join(f'{step}%' for step in _RESUMED_AT)} |"
    yield "|---" * (1 + len(_RESUMED_AT)) + "|"
    seconds = [[_resume(who, data, step) for who in ("ours", "indexed", "streamed")] for step in _RESUMED_AT]
    for name, *each in zip(("Ours", "Trainer, by index", "Trainer, streaming"), *seconds, strict=True):
        yield f"| {name} | {' | '.join(f'{value:.1f}' for value in each)} |"


def _resume(who: str, data: Path, step: int) -> float:
    """Return the seconds from launch to the first step, when resuming at `step`."""
    run = data.with_name(f"{who}-from-{step}")
    if who == "ours":
        saved = Path("checkpoints", checkpoint_name(step))
        shutil.copytree(data.with_name(who) / saved, run / saved, copy_function=os.link)
        shutil.copy(data.with_name(who) / "run.json", run)
    checkpoint = data.with_name("indexed") / f"checkpoint-{step}"
    return _timed(_command(who, data, run, checkpoint), only_first_step=True).first_step
