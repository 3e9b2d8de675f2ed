"""Time ds-ckpt against DeepSpeed's converters, as whole processes on a checkpoint in the page cache."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.timing import Comparison, race
from ds_train.checkpoint.saved import CHECKPOINTS, SavedModel

_Command = Sequence[str | Path]
_DS_CKPT = [sys.executable, "-c", "from ds_train.commands.ds_ckpt import main; main()"]


def _run(command: _Command) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)


def _peak_private_mb(command: _Command) -> float:
    """Run a command, and return its peak of resident memory that no file backs.

    That is the memory which the kernel cannot take back.
    """
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.002)
    return peak / 1e6


def _clear(out: Path) -> None:
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # No rival pays for another's writes.


def _race(commands: dict[str, _Command], out: Path, rounds: int, warm_up: int) -> dict[str, list[float]]:
    return race(
        {name: partial(_run, command) for name, command in commands.items()},
        rounds,
        partial(_clear, out),
        warm_up,
    )


def exporting(run: Path, stage: int, scratch: Path) -> Iterator[str]:
    """Compare `ds-ckpt export` with `zero_to_fp32.py`, and with copying a file of the same size."""
    out = scratch / "out"
    whole = scratch / "whole.safetensors"
    _run([*_DS_CKPT, "export", run, whole, "--overwrite"])
    script = run / CHECKPOINTS / "zero_to_fp32.py"
    exports: dict[str, _Command] = {
        "ours": [*_DS_CKPT, "export", run, out / "export"],
        "theirs": [sys.executable, script, script.parent, out, "--safe_serialization"],
        "copy": ["install", "-D", whole, out / "copy"],
    }
    seconds = _race(exports, out, 5, warm_up=1)
    name = f"`export`, stage {stage}"
    yield Comparison(name, seconds["ours"], "zero_to_fp32.py", seconds["theirs"], None).row()
    yield Comparison("The same", seconds["ours"], "copying its output", seconds["copy"], None).row()

    peaks = []
    for rival in ("ours", "theirs"):
        _clear(out)
        peaks.append(_peak_private_mb(exports[rival]))
    cells = f"{peaks[0]:,.0f} MB | {peaks[1]:,.0f} MB (zero_to_fp32.py) | {peaks[1] / peaks[0]:.0f}× less"
    yield f"| Its peak private memory | {cells} |"


def resharding(run: Path, stage: int, scratch: Path) -> Iterator[str]:
    """Compare `ds-ckpt reshard` with `ds_to_universal.py`, and with copying the checkpoint."""
    saved = SavedModel.find(run)
    out = scratch / "out"
    universal = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--input_folder"]
    reshards: dict[str, _Command] = {
        "ours": [*_DS_CKPT, "reshard", run, out / "resharded", "--ranks", "3"],
        "theirs": [*universal, str(saved.path), "--output_folder", out / "universal"],
        "copy": ["cp", "-r", saved.path, out],
    }
    seconds = _race(reshards, out, 2, warm_up=0)
    name = f"`reshard` to 3 ranks, stage {stage}"
    yield Comparison(name, seconds["ours"], "ds_to_universal.py", seconds["theirs"], None).row()
    yield Comparison("The same", seconds["ours"], "copying the checkpoint", seconds["copy"], None).row()
    _clear(out)
