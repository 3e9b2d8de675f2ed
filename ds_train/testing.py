"""Check that a task gives the same run on any hardware."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.messages import show_messages
from ds_train.recipe import load_recipe
from ds_train.registry import engine_type
from ds_train.run import METRICS, Run
from ds_train.runtime import launch, signals, supervisor

_TOLERANCE = 1e-4
_FIXED = ("precision=fp32", "run.deterministic=true", "log.every=1", "log.wandb=disabled", "eval.every=0")
_PLAIN = ("deepspeed=zero0", "data.workers=0", "train.checkpoint_activations=false")
_SHARDED = ("deepspeed=zero3", "data.workers=2", "train.checkpoint_activations=true")


def check_task(recipe: str | os.PathLike[str], *overrides: str, steps: int = 20) -> dict[str, float]:
    """Train on several layouts, with and without interruptions, and raise AssertionError if they differ.

    Returns the largest relative gap in the losses of each comparison.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder, halfway = Path(temporary), f"run.stop_after={steps // 2}"

        def run(name: str, *changes: str) -> list[str]:
            own = [f"train.steps={steps}", f"run.dir={folder / name}", "run.stop_after=null"]
            return [str(recipe), *overrides, *_FIXED, *own, *changes]

        source, *keys = run("reference")
        Run(load_recipe(source, keys)).check(1)
        _train(folder, 1, [run("reference", *_PLAIN), run("resumed", *_PLAIN, halfway)])
        shutil.copytree(folder / "resumed", folder / "moved")
        pair = min(2, supervisor.count_gpus() or 2)
        _train(folder, pair, [run("sharded", *_SHARDED), run("moved", "deepspeed=zero2")])
        _train(folder, 1, [run("resumed", *_PLAIN)])

        gaps, problems = {}, []
        for name, tolerance, what in (
            ("resumed", 0.0, "after resuming on the same layout"),
            ("sharded", _TOLERANCE, f"on {pair} ranks at ZeRO-3, with loader workers and recomputation"),
            ("moved", _TOLERANCE, f"after moving to {pair} ranks at ZeRO-2"),
        ):
            expected, found = _losses(folder / "reference"), _losses(folder / name)
            each = {key: _gap(found.get(key), value) for key, value in expected.items()}
            gaps[name] = max(each.values())
            differing = [
                *(f"{key} is {found.get(key)}, not {expected[key]}" for key in each if each[key] > tolerance),
                *_other_buffers(folder / name, folder / "reference", 10 * tolerance),
            ]
            problems += [f"{what}, {first}" for first in differing[:1]]
    if problems:
        raise AssertionError(f"{recipe} gives another run:" + "".join(f"\n  {one}" for one in problems))
    return gaps


def _train(folder: Path, ranks: int, runs: Sequence[list[str]]) -> None:
    (folder / "runs.json").write_text(json.dumps(runs))
    result = subprocess.run(
        [sys.executable, "-m", __name__, str(ranks), str(folder / "runs.json")],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        raise AssertionError(f"training failed at world size {ranks}:\n{result.stdout[-6000:]}")


def _losses(run: Path) -> dict[str, float | None]:
    return {
        f"{key} at step {row['step']}": value
        for row in map(json.loads, (run / METRICS).read_text().splitlines())
        for key, value in row.items()
        if key == "loss" or (key.startswith("eval/") and key.endswith("/loss"))
    }


def _gap(found: float | None, expected: float | None) -> float:
    """A loss that is not finite is logged as None, and proves nothing."""
    if found is None or expected is None:
        return math.inf
    return abs(found - expected) / (abs(expected) or 1)


def _other_buffers(run: Path, reference: Path, tolerance: float) -> Iterator[str]:
    """A running average that each rank keeps for itself need not show in the training loss."""
    found, expected = (ZeroCheckpoint(SavedModel.find(one).path) for one in (run, reference))
    for name in sorted(expected.weights.keys() - expected.optimizer.keys()):
        if not np.allclose(found.weights[name].whole(), expected.weights[name].whole(), tolerance, tolerance):
            yield f"{name} ends with other values"


def _train_as_rank(runs: Sequence[list[str]]) -> None:
    from ds_train.runtime.ranks import Ranks
    from ds_train.trainer import train

    with Ranks.join(deterministic=True) as ranks:
        for source, *keys in runs:
            recipe = load_recipe(source, keys)
            train(recipe, engine_type(recipe), ranks)


if __name__ == "__main__":
    if not launch.is_rank():
        sys.exit(supervisor.supervise(int(sys.argv[1]), sys.argv[1:]))
    signals.unblock()
    show_messages()
    launch.run_reporting_once(lambda: _train_as_rank(json.loads(Path(sys.argv[2]).read_text())))
