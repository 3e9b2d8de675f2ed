"""The example against the transformers Trainer with DeepSpeed, as whole commands."""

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
_STEPS, _ROUNDS, _RESUMED_AT = 100, 2, (10, 50, 90)


class Timing(NamedTuple):
    first_step: float
    last_step: float
    end: float


def _timed(command: list[str], only_first_step: bool = False) -> Timing:
    start, steps, lines = time.perf_counter(), [], []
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
    keys = [f"data.train={data}", f"run.dir={run}", f"train.steps={_STEPS}", "checkpoint.every=10"]
    if who == "ours":
        return under_deepspeed(2, "ds_train", "train", _EXAMPLE, *keys, "checkpoint.keep=10")
    pages = [
        "env",
        f"THP_MEM_ALLOC_ENABLE={int(who == 'tuned')}",
    ]  # ds-train sets this where there is no GPU.
    reader = "streamed" if who == "streamed" else "indexed"
    return [
        *pages,
        *under_deepspeed(2, "benchmarks.rival_program", reader, checkpoint or "-", _EXAMPLE, *keys),
    ]


def measure(folder: Path) -> Iterator[str]:
    data, batch = folder / "rival" / "train", load_recipe(_EXAMPLE).train.global_batch
    write_dataset(labelled_shapes.source("train", _STEPS * batch, 0), data, PackOptions())
    timings: dict[str, list[Timing]] = {"indexed": [], "ours": [], "tuned": []}
    for turn in range(_ROUNDS):
        for who in sorted(timings, reverse=bool(turn % 2)):
            shutil.rmtree(data.with_name(who), ignore_errors=True)
            timings[who].append(_timed(_command(who, data, data.with_name(who))))
    theirs, ours, tuned = ([one.end for one in each] for each in timings.values())
    yield Comparison("The whole command", ours, "Trainer", theirs, _STEPS * batch, "1.1×").row()
    yield Comparison("… with huge pages for the Trainer too", ours, "Trainer", tuned, _STEPS * batch).row()
    theirs, ours, _ = ([one.last_step - one.first_step for one in each] for each in timings.values())
    yield Comparison("From the first step to the last", ours, "Trainer", theirs, (_STEPS - 1) * batch).row()

    yield f"\n| Seconds to the first step, resuming at | {' | '.join(f'{at}%' for at in _RESUMED_AT)} |"
    yield "|---" * (1 + len(_RESUMED_AT)) + "|"
    seconds = [[_resume(who, data, step) for who in ("ours", "indexed", "streamed")] for step in _RESUMED_AT]
    for name, *each in zip(("Ours", "Trainer, by index", "Trainer, streaming"), *seconds, strict=True):
        yield f"| {name} | {' | '.join(f'{one:.1f}' for one in each)} |"


def _resume(who: str, data: Path, step: int) -> float:
    run = data.with_name(f"{who}-from-{step}")
    if who == "ours":
        saved = Path("checkpoints", checkpoint_name(step))
        shutil.copytree(data.with_name(who) / saved, run / saved, copy_function=os.link)
        shutil.copy(data.with_name(who) / "run.json", run)
    return _timed(_command(who, data, run, data.with_name("indexed") / f"checkpoint-{step}"), True).first_step
